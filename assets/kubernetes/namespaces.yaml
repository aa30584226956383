apiVersion: v1
kind: Namespace
metadata:
  name: torpor-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# Torpor makes pods here and nowhere else. The restriction keeps that right from giving power over a node.
apiVersion: v1
kind: Namespace
metadata:
  name: torpor-placeholders
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# No guard can ever be evicted. A node deletes its own once a drain has moved its VMs.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: torpor-guards
  namespace: torpor-placeholders
spec:
  minAvailable: 1000000
  selector:
    matchLabels:
      torpor.dev/role: guard

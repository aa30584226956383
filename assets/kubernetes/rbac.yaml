apiVersion: v1
kind: ServiceAccount
metadata:
  name: torpor-node
  namespace: torpor-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: torpor-controller
  namespace: torpor-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: torpor-node
rules:
  - apiGroups: [torpor.dev]
    resources: [microvms]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [torpor.dev]
    resources: [microvms/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: torpor-controller
rules:
  - apiGroups: [torpor.dev]
    resources: [microvms]
    verbs: [list, watch, patch]
  - apiGroups: [torpor.dev]
    resources: [microvms/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: torpor-node
  namespace: torpor-system
rules:
  # Each node tells the others its address in a Lease.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch, create, patch]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [torpor-cluster]
    verbs: [get, list, watch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: torpor-controller
  namespace: torpor-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: torpor-placeholders
  namespace: torpor-placeholders
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, delete]
  # The namespace owns the placeholders, and an owner is named by its uid.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [torpor-placeholders]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: torpor-node
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: torpor-node}
subjects:
  - {kind: ServiceAccount, name: torpor-node, namespace: torpor-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: torpor-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: torpor-controller}
subjects:
  - {kind: ServiceAccount, name: torpor-controller, namespace: torpor-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: torpor-node
  namespace: torpor-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: torpor-node}
subjects:
  - {kind: ServiceAccount, name: torpor-node, namespace: torpor-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: torpor-controller
  namespace: torpor-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: torpor-controller}
subjects:
  - {kind: ServiceAccount, name: torpor-controller, namespace: torpor-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: torpor-placeholders
  namespace: torpor-placeholders
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: torpor-placeholders}
subjects:
  - {kind: ServiceAccount, name: torpor-node, namespace: torpor-system}
  - {kind: ServiceAccount, name: torpor-controller, namespace: torpor-system}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: torpor-controller
  namespace: torpor-system
spec:
  # A second one at a time does no harm, so there is no election.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: torpor-controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: torpor-controller
    spec:
      serviceAccountName: torpor-controller
      priorityClassName: system-cluster-critical
      # Failover waits for it, so it leaves a lost node sooner than other pods do.
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      enableServiceLinks: false
      containers:
        - name: torpor
          image: torpor
          args: [torpor, cluster, controller]
          resources:
            requests: {cpu: 10m, memory: 64Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}

# The first node fills this with the cluster's certificate and key. It also holds the hashes of the tokens.
apiVersion: v1
kind: Secret
metadata:
  name: torpor-cluster
  namespace: torpor-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: torpor-node
  namespace: torpor-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: torpor-node
  # Two orchestrators cannot share a home, so the old pod must end before the new one starts.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: torpor-node
    spec:
      serviceAccountName: torpor-node
      # Guests' memory counts as this pod's, so it has no limit and must never be evicted.
      priorityClassName: system-node-critical
      # A taint keeps VMs away, unless they tolerate it. It must not end those that are there.
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      # The time in which every running VM must hibernate.
      terminationGracePeriodSeconds: 600
      enableServiceLinks: false
      containers:
        - name: torpor
          image: torpor
          args:
            - torpor
            - cluster
            - node
            - --name=$(NODE_NAME)
            - --address=$(POD_IP)
            - --placeholder-image=$(PLACEHOLDER_IMAGE)
            - --config=/etc/torpor/config.toml
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # kustomization.yaml sets this to the container's own image.
            - name: PLACEHOLDER_IMAGE
              value: torpor
            - name: TORPOR_HOME
              value: /var/lib/torpor
            # Otherwise a verb that is run in the pod while it starts would start an orchestrator of its own.
            - name: TORPOR_SOCKET
              value: /var/lib/torpor/torpor.sock
          envFrom:
            - secretRef: {name: torpor-archive, optional: true}
          ports:
            - {name: api, containerPort: 7420}
            - {name: e2b, containerPort: 7421}
          readinessProbe:
            exec:
              command: [torpor, status]
            periodSeconds: 10
            timeoutSeconds: 10
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          # This gives it /dev/kvm on the nodes that have one, and lets it jail its VMMs.
          securityContext:
            privileged: true
          volumeMounts:
            - {name: home, mountPath: /var/lib/torpor}
            - {name: config, mountPath: /etc/torpor, readOnly: true}
      volumes:
        - name: home
          hostPath: {path: /var/lib/torpor, type: DirectoryOrCreate}
        - name: config
          configMap: {name: torpor-config}

# kubectl apply -k assets/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespaces.yaml
  - microvm.yaml
  - rbac.yaml
  - node.yaml
  - controller.yaml
  - service.yaml

# Name the image that you built from assets/Containerfile.
images:
  - name: torpor
    newName: localhost/torpor
    newTag: 0.1.0

# A changed file gets a new name, and so replaces the nodes' pods one by one.
configMapGenerator:
  - name: torpor-config
    namespace: torpor-system
    files: [config.toml]

replacements:
  - source: {kind: DaemonSet, name: torpor-node, fieldPath: spec.template.spec.containers.0.image}
    targets:
      - select: {kind: DaemonSet, name: torpor-node}
        fieldPaths: ['spec.template.spec.containers.0.env.[name=PLACEHOLDER_IMAGE].value']

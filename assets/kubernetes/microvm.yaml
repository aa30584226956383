apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: microvms.torpor.dev
spec:
  group: torpor.dev
  scope: Namespaced
  names: {kind: MicroVM, plural: microvms, singular: microvm, shortNames: [mvm]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      # A node watches only its own VMs, and the controller only those that have no node.
      selectableFields:
        - jsonPath: .status.assignedNode
      additionalPrinterColumns:
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Node, type: string, jsonPath: .status.node}
        - {name: Tier, type: string, jsonPath: .status.tier}
        - {name: Expires, type: string, jsonPath: .status.expiresAt}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: VM, type: string, jsonPath: .status.name, priority: 1}
        - {name: Id, type: string, jsonPath: .status.id, priority: 1}
        - {name: Message, type: string, jsonPath: .status.message, priority: 1}
      schema:
        openAPIV3Schema:
          type: object
          description: A VM that sleeps when it is idle, and keeps its memory.
          x-kubernetes-validations:
            - rule: size(self.metadata.name) <= 63
              message: a VM's name has at most 63 characters
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              default: {}
              properties:
                image:
                  description: An image that torpor image import has named. By default the built-in one. It cannot be changed.
                  type: string
                  default: default
                  pattern: '^[A-Za-z0-9][A-Za-z0-9._-]*$'
                  maxLength: 63
                  x-kubernetes-validations:
                    - {rule: self == oldSelf, message: it cannot be changed}
                memory:
                  description: The guest's memory, such as 512Mi or 2Gi. By default 256Mi. It cannot be changed.
                  type: string
                  default: 256Mi
                  pattern: '^[1-9][0-9]{0,7}(Mi|Gi)$'
                  maxLength: 10
                  x-kubernetes-validations:
                    - {rule: self == oldSelf, message: it cannot be changed}
                    - {rule: '!quantity(self).isLessThan(quantity("128Mi"))', message: a guest needs 128Mi or more}
                cpus:
                  description: The number of processors, by default 1. It cannot be changed.
                  type: integer
                  default: 1
                  minimum: 1
                  maximum: 32
                  x-kubernetes-validations:
                    - {rule: self == oldSelf, message: it cannot be changed}
                disk:
                  description: The size of the guest's disk, by default 4Gi. It cannot be changed.
                  type: string
                  default: 4Gi
                  pattern: '^[1-9][0-9]{0,7}(Mi|Gi)$'
                  maxLength: 10
                  x-kubernetes-validations:
                    - {rule: self == oldSelf, message: it cannot be changed}
                    - rule: '!quantity(self).isLessThan(quantity("64Mi")) && !quantity(self).isGreaterThan(quantity("4Ti"))'
                      message: a disk holds from 64Mi to 4096Gi
                run:
                  description: A shell line to start at each boot.
                  type: string
                  minLength: 1
                  maxLength: 4096
                idle:
                  description: How long it may have nothing to do before it sleeps, such as 5m, or auto or never.
                  type: string
                  pattern: '^(auto|never|([1-9][0-9]{0,4}[smhd]){1,3})$'
                retain:
                  description: How long it is kept while it sleeps, such as 30d, or forever.
                  type: string
                  pattern: '^(forever|([1-9][0-9]{0,4}[smhd]){1,3})$'
                checkpointEvery:
                  description: How often it is captured while it runs, or never. With failover, the default is 5m.
                  type: string
                  pattern: '^(never|([1-9][0-9]{0,4}[smhd]){1,3})$'
                egress:
                  description: What it may connect to, each as HOST:PORT.
                  type: array
                  maxItems: 256
                  x-kubernetes-list-type: set
                  items:
                    type: string
                    maxLength: 270
                    pattern: '^(\*|(\*\.)?[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*(/[0-9]{1,2})?|\[[0-9A-Fa-f:.]+(/[0-9]{1,3})?\](/[0-9]{1,3})?):(\*|[1-9][0-9]{0,4}(-[1-9][0-9]{0,4})?)$'
                operatingMode:
                  description: Running lets it wake when it is called. Suspended hibernates it and refuses every wake.
                  type: string
                  default: Running
                  enum: [Running, Suspended]
                failover:
                  description: Whether another node takes it over, from its last copy in the archive, when its own is lost.
                  type: boolean
                  default: false
                podTemplate:
                  description: Where it may run. This counts when it is created and when it moves.
                  type: object
                  properties:
                    spec:
                      type: object
                      properties:
                        nodeSelector:
                          type: object
                          additionalProperties: {type: string}
                        affinity:
                          type: object
                          properties:
                            nodeAffinity:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                        tolerations:
                          type: array
                          maxItems: 64
                          items:
                            type: object
                            properties:
                              key: {type: string}
                              operator: {type: string, enum: [Exists, Equal]}
                              value: {type: string}
                              effect: {type: string, enum: [NoSchedule, PreferNoSchedule, NoExecute]}
            status:
              type: object
              properties:
                id: {type: string, description: The VM's id in Torpor.}
                name: {type: string, description: The VM's name in Torpor.}
                message: {type: string, description: That of a condition which is false.}
                state: {type: string, description: 'As torpor ls gives it, or pending, moving or lost.'}
                node: {type: string, description: The node that had it last.}
                home: {type: string, description: That node's name in the archive.}
                assignedNode: {type: string, description: The node that has it or is to take it.}
                tier: {type: string, description: 'Where it sleeps: warm, cold or archive.'}
                expiresAt: {type: string, format: date-time, description: When it expires unless it wakes first.}
                lastSafeAt: {type: string, format: date-time, description: 'With failover, the time of its latest copy in the archive.'}
                memoryBytes: {type: integer, format: int64, description: What its placeholder requests.}
                wakesOnArrival: {type: boolean, description: It was running when its move began.}
                suspended: {type: boolean, description: It is held because of its operatingMode.}
                egress:
                  description: The rules that it has because of its spec.
                  type: array
                  items: {type: string}
                refusals:
                  description: The nodes that could not take it, and why.
                  type: object
                  additionalProperties: {type: string}
                lastFailover:
                  description: The node that was lost, and how old the copy was that it went on from.
                  type: object
                  properties:
                    from: {type: string}
                    at: {type: string, format: date-time}
                    copyTakenAt: {type: string, format: date-time}
                    copyAgeSeconds: {type: integer, format: int64}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ['True', 'False', Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}

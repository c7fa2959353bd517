---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: resourceflavors.kueue.x-k8s.io
spec:
  group: kueue.x-k8s.io
  names:
    kind: ResourceFlavor
    plural: resourceflavors
    shortNames:
    - flavor
    - flavors
    - rf
    singular: resourceflavor
  scope: Cluster
  versions:
  - name: v1beta2
    schema:
      openAPIV3Schema:
        description: A kind of node.
        properties:
          spec:
            default: {}
            description: A kind of node that quota is given for.
            properties:
              nodeLabels:
                additionalProperties:
                  type: string
                description: Added to the node selector of the pods that are admitted on this flavor.
                maxProperties: 8
                type: object
                x-kubernetes-map-type: atomic
              nodeTaints:
                description: A pod set gets this flavor only if it tolerates these.
                items:
                  properties:
                    effect:
                      enum:
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                    key:
                      type: string
                    timeAdded:
                      format: date-time
                      type: string
                    value:
                      type: string
                  required:
                  - effect
                  - key
                  type: object
                maxItems: 8
                type: array
              tolerations:
                description: Added to the pods that are admitted on this flavor.
                items:
                  properties:
                    effect:
                      enum:
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                    key:
                      type: string
                    operator:
                      enum:
                      - Equal
                      - Exists
                      type: string
                    tolerationSeconds:
                      format: int64
                      type: integer
                    value:
                      type: string
                  type: object
                maxItems: 8
                type: array
              topologyName:
                description: Not honoured; queues that use the flavor say so in their status.
                nullable: true
                type: string
            type: object
        title: ResourceFlavor
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterqueues.kueue.x-k8s.io
spec:
  group: kueue.x-k8s.io
  names:
    kind: ClusterQueue
    plural: clusterqueues
    shortNames:
    - cq
    singular: clusterqueue
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.cohortName
      name: Cohort
      type: string
    - jsonPath: .spec.queueingStrategy
      name: Strategy
      priority: 1
      type: string
    - jsonPath: .status.pendingWorkloads
      name: Pending Workloads
      type: integer
    - jsonPath: .status.admittedWorkloads
      name: Admitted Workloads
      priority: 1
      type: integer
    name: v1beta2
    schema:
      openAPIV3Schema:
        description: A pool of quota, and the workloads that wait for it.
        properties:
          spec:
            default: {}
            description: The quota, and who may use it in what order.
            properties:
              admissionChecksStrategy:
                description: Not honoured, so a queue that sets it admits nothing.
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              admissionScope:
                description: Not honoured.
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              cohortName:
                description: "Not honoured: the queue neither borrows nor lends."
                nullable: true
                type: string
              concurrentAdmissionPolicy:
                description: Not honoured.
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              fairSharing:
                description: Not honoured.
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              flavorFungibility:
                description: Matters only with borrowing or preemption. The first flavor that fits is taken.
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              namespaceSelector:
                description: "The namespaces that may use the queue: {} is all of them, and leaving it out is none."
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    maxItems: 64
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
                x-kubernetes-map-type: atomic
              preemption:
                description: Only Never is honoured.
                nullable: true
                properties:
                  borrowWithinCohort:
                    nullable: true
                    properties:
                      maxPriorityThreshold:
                        format: int32
                        nullable: true
                        type: integer
                      policy:
                        default: Never
                        enum:
                        - Never
                        - LowerPriority
                        - LowerOrNewerEqualPriority
                        - Any
                        type: string
                    type: object
                  reclaimWithinCohort:
                    default: Never
                    enum:
                    - Never
                    - LowerPriority
                    - LowerOrNewerEqualPriority
                    - Any
                    type: string
                  withinClusterQueue:
                    default: Never
                    enum:
                    - Never
                    - LowerPriority
                    - LowerOrNewerEqualPriority
                    - Any
                    type: string
                type: object
              queueingStrategy:
                default: BestEffortFIFO
                description: >-
                  Whether a workload that does not fit holds up those behind it (StrictFIFO) or
                  lets them pass.
                enum:
                - StrictFIFO
                - BestEffortFIFO
                type: string
              resourceGroups:
                items:
                  description: Resources that a pod set takes from one and the same flavor.
                  properties:
                    coveredResources:
                      items:
                        type: string
                      maxItems: 64
                      minItems: 1
                      type: array
                    flavors:
                      description: Tried in this order.
                      items:
                        properties:
                          name:
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                          resources:
                            description: One entry for each covered resource.
                            items:
                              properties:
                                borrowingLimit:
                                  description: Not honoured.
                                  maxLength: 64
                                  minimum: 0.0
                                  nullable: true
                                  pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                                  x-kubernetes-int-or-string: true
                                lendingLimit:
                                  description: Not honoured.
                                  maxLength: 64
                                  minimum: 0.0
                                  nullable: true
                                  pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                                  x-kubernetes-int-or-string: true
                                name:
                                  type: string
                                nominalQuota:
                                  description: The most that the queue's admitted workloads may hold together.
                                  maxLength: 64
                                  minimum: 0.0
                                  pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                                  x-kubernetes-int-or-string: true
                              required:
                              - name
                              - nominalQuota
                              type: object
                            maxItems: 64
                            minItems: 1
                            type: array
                            x-kubernetes-list-map-keys:
                            - name
                            x-kubernetes-list-type: map
                        required:
                        - name
                        - resources
                        type: object
                      maxItems: 64
                      minItems: 1
                      type: array
                      x-kubernetes-list-map-keys:
                      - name
                      x-kubernetes-list-type: map
                  required:
                  - coveredResources
                  - flavors
                  type: object
                maxItems: 16
                type: array
              stopPolicy:
                default: None
                description: Hold stops admissions. HoldAndDrain does too, but evicts nothing.
                enum:
                - None
                - Hold
                - HoldAndDrain
                type: string
            type: object
          status:
            description: What waits in a queue, and what holds its quota.
            nullable: true
            properties:
              admittedWorkloads:
                format: int32
                nullable: true
                type: integer
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      type: integer
                    reason:
                      type: string
                    status:
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                maxItems: 16
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              flavorsReservation:
                items:
                  properties:
                    name:
                      type: string
                    resources:
                      items:
                        properties:
                          name:
                            type: string
                          total:
                            maxLength: 64
                            minimum: 0.0
                            pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                            x-kubernetes-int-or-string: true
                        required:
                        - name
                        - total
                        type: object
                      type: array
                  required:
                  - name
                  - resources
                  type: object
                nullable: true
                type: array
              flavorsUsage:
                items:
                  properties:
                    name:
                      type: string
                    resources:
                      items:
                        properties:
                          name:
                            type: string
                          total:
                            maxLength: 64
                            minimum: 0.0
                            pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                            x-kubernetes-int-or-string: true
                        required:
                        - name
                        - total
                        type: object
                      type: array
                  required:
                  - name
                  - resources
                  type: object
                nullable: true
                type: array
              pendingWorkloads:
                format: int32
                nullable: true
                type: integer
              reservingWorkloads:
                format: int32
                nullable: true
                type: integer
            type: object
        title: ClusterQueue
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: localqueues.kueue.x-k8s.io
spec:
  group: kueue.x-k8s.io
  names:
    kind: LocalQueue
    plural: localqueues
    shortNames:
    - queue
    - queues
    - lq
    singular: localqueue
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.clusterQueue
      name: ClusterQueue
      type: string
    - jsonPath: .status.pendingWorkloads
      name: Pending Workloads
      type: integer
    - jsonPath: .status.admittedWorkloads
      name: Admitted Workloads
      type: integer
    name: v1beta2
    schema:
      openAPIV3Schema:
        description: A namespace's way into a ClusterQueue.
        properties:
          spec:
            description: Where the queue's workloads go.
            properties:
              clusterQueue:
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                type: string
                x-kubernetes-validations:
                - message: cannot be changed; delete the LocalQueue and create it again
                  rule: self == oldSelf
              fairSharing:
                description: Not honoured.
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              stopPolicy:
                default: None
                description: Hold stops admissions. HoldAndDrain does too, but evicts nothing.
                enum:
                - None
                - Hold
                - HoldAndDrain
                type: string
            required:
            - clusterQueue
            type: object
          status:
            description: What waits in a queue, and what holds its quota.
            nullable: true
            properties:
              admittedWorkloads:
                format: int32
                nullable: true
                type: integer
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      type: integer
                    reason:
                      type: string
                    status:
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                maxItems: 16
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              flavorsReservation:
                items:
                  properties:
                    name:
                      type: string
                    resources:
                      items:
                        properties:
                          name:
                            type: string
                          total:
                            maxLength: 64
                            minimum: 0.0
                            pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                            x-kubernetes-int-or-string: true
                        required:
                        - name
                        - total
                        type: object
                      type: array
                  required:
                  - name
                  - resources
                  type: object
                nullable: true
                type: array
              flavorsUsage:
                items:
                  properties:
                    name:
                      type: string
                    resources:
                      items:
                        properties:
                          name:
                            type: string
                          total:
                            maxLength: 64
                            minimum: 0.0
                            pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                            x-kubernetes-int-or-string: true
                        required:
                        - name
                        - total
                        type: object
                      type: array
                  required:
                  - name
                  - resources
                  type: object
                nullable: true
                type: array
              pendingWorkloads:
                format: int32
                nullable: true
                type: integer
              reservingWorkloads:
                format: int32
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: LocalQueue
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: workloads.kueue.x-k8s.io
spec:
  group: kueue.x-k8s.io
  names:
    kind: Workload
    plural: workloads
    shortNames:
    - kwl
    - kueueworkload
    - kueueworkloads
    singular: workload
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.queueName
      name: Queue
      type: string
    - jsonPath: .status.admission.clusterQueue
      name: Reserved in
      type: string
    - jsonPath: .status.conditions[?(@.type=='Admitted')].status
      name: Admitted
      type: string
    - jsonPath: .status.conditions[?(@.type=='Finished')].status
      name: Finished
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta2
    schema:
      openAPIV3Schema:
        description: Pods that are admitted together. Each queued job has one.
        properties:
          spec:
            description: What the workload needs, and where it waits.
            properties:
              active:
                default: true
                description: False stops the workload and keeps it out of the queue.
                type: boolean
              maximumExecutionTimeSeconds:
                description: Not honoured.
                format: int32
                nullable: true
                type: integer
              podSets:
                items:
                  description: Pods that are alike.
                  properties:
                    count:
                      default: 1
                      format: int32
                      minimum: 0.0
                      type: integer
                    minCount:
                      description: Not honoured.
                      format: int32
                      nullable: true
                      type: integer
                    name:
                      default: main
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                    template:
                      description: A pod template.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    topologyRequest:
                      description: Not honoured.
                      nullable: true
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - template
                  type: object
                maxItems: 18
                minItems: 1
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              preemptionGates:
                description: Not honoured.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              priority:
                description: Higher is admitted first.
                format: int32
                nullable: true
                type: integer
              priorityClassRef:
                description: Where the priority came from.
                nullable: true
                properties:
                  group:
                    type: string
                  kind:
                    type: string
                  name:
                    type: string
                required:
                - group
                - kind
                - name
                type: object
              queueName:
                description: A LocalQueue in the same namespace.
                maxLength: 253
                type: string
            required:
            - podSets
            type: object
          status:
            nullable: true
            properties:
              admission:
                description: The quota that the workload holds, until it finishes or this is removed.
                nullable: true
                properties:
                  clusterQueue:
                    type: string
                  podSetAssignments:
                    items:
                      properties:
                        count:
                          format: int32
                          nullable: true
                          type: integer
                        flavors:
                          additionalProperties:
                            type: string
                          description: The flavor of each resource.
                          type: object
                        name:
                          default: main
                          type: string
                        resourceUsage:
                          additionalProperties:
                            maxLength: 64
                            minimum: 0.0
                            pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                            x-kubernetes-int-or-string: true
                          description: What all the pods take together, their claims included.
                          type: object
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    maxItems: 18
                    type: array
                required:
                - clusterQueue
                - podSetAssignments
                type: object
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      type: integer
                    reason:
                      type: string
                    status:
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                maxItems: 16
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        title: Workload
        type: object
    served: true
    storage: true
    subresources:
      status: {}

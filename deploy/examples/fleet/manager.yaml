# On the manager, after `berth fleet join`: a team may use 8 GPUs in the whole fleet, at most 4 of them on demand.
# A job is charged for the flavor of the same name as the one that its worker gives it.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: on-demand}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: spot}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata: {name: research}
spec:
  namespaceSelector: {}
  preemption: {withinClusterQueue: LowerPriority}
  admissionChecksStrategy:
    admissionChecks: [{name: fleet}]
  resourceGroups:
    - coveredResources: [nvidia.com/gpu]
      flavors:
        - {name: on-demand, resources: [{name: nvidia.com/gpu, nominalQuota: 4}]}
        - {name: spot, resources: [{name: nvidia.com/gpu, nominalQuota: 4}]}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {name: lq}
spec: {clusterQueue: research}

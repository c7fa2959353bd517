# A kube-scheduler configuration that packs the pods that no queue manages: kube-scheduler --config=THIS.
#
# It keeps the default profile as it is, for pods that should spread. A pod with `schedulerName: packing` goes to the
# fullest node. To pack all pods, delete the first profile and call the second default-scheduler.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  kubeconfig: /etc/kubernetes/scheduler.conf
profiles:
  - schedulerName: default-scheduler
  - schedulerName: packing
    # On a large cluster it would otherwise look at a few nodes, and miss the full ones.
    percentageOfNodesToScore: 100
    plugins:
      score:
        disabled:
          - name: NodeResourcesBalancedAllocation
          - name: ImageLocality
    pluginConfig:
      - name: NodeResourcesFit
        args:
          scoringStrategy:
            type: MostAllocated
            # It cannot see the devices of claims, so pods that have those are packed by their CPU and memory.
            resources:
              - {name: nvidia.com/gpu, weight: 10}
              - {name: google.com/tpu, weight: 10}
              - {name: nvidia.com/gpu.shared, weight: 5}
              - {name: cpu, weight: 1}
              - {name: memory, weight: 1}
      # Without its built-in constraints, which spread a Deployment's pods. Those that a pod states still hold.
      - name: PodTopologySpread
        args:
          defaultingType: List

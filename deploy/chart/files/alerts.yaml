# Prometheus's rule file. It expects the jobs berth-agent and berth-controller, and the label `node` on an agent's series.
groups:
  - name: berth-agent
    rules:
      - alert: BerthAgentDown
        expr: up{job="berth-agent"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The agent of {{ $labels.node }} does not answer
          description: Running pods keep their devices. Pods with claims can neither start nor end there. Read the agent's log.
      - alert: BerthAcceleratorUnhealthy
        expr: min by (node, accelerator) (berth_accelerator_healthy) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.accelerator }} of {{ $labels.node }} is out of service"
          description: The Node's condition AcceleratorUnhealthy names the fault.
      - alert: BerthDeviceCallsFailing
        expr: sum by (node, driver, call) (rate(berth_kubelet_call_failures_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.call }} keeps failing for {{ $labels.driver }} on {{ $labels.node }}"
          description: A pod there cannot start or end. Its Events say why.
      - alert: BerthShareExceeded
        expr: max by (node, accelerator, namespace, pod) (berth_holder_share_exceeded_bytes) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} uses more GPU memory than its share"
          description: Its neighbours on the card may run out. Give it a larger share, or MPS, which enforces one.
  - name: berth-controller
    rules:
      - alert: BerthHasNoLeader
        expr: absent(berth_leader)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No controller is admitting jobs
          description: If no replica is ready, queued jobs are refused too. Read the controller's log; Kueue may be running.
      - alert: BerthControllerDown
        expr: up{job="berth-controller"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The controller {{ $labels.pod }} does not answer
          description: Another replica carries on, if there is one. Read this one's log.
      - alert: BerthQueueInactive
        expr: max by (cluster_queue) (kueue_cluster_queue_status{status="pending"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: ClusterQueue {{ $labels.cluster_queue }} admits nothing
          description: It is stopped, or names something that is missing. Its condition Active says which.
      - alert: BerthQueueStalled
        expr: |
          sum by (cluster_queue) (kueue_pending_workloads) > 0
          and sum by (cluster_queue) (kueue_reserving_active_workloads) == 0
          and max by (cluster_queue) (kueue_cluster_queue_status{status="active"}) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Jobs wait in ClusterQueue {{ $labels.cluster_queue }}, and none of its jobs runs
          description: Ask `berth why` about the first of them.
      - alert: BerthGpusIdle
        expr: max(berth_idle_gpus) > 0 and sum(kueue_pending_workloads) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} GPUs are held and idle while jobs wait"
          description: "`berth savings` names their holders."

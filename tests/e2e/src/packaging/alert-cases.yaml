# For `promtool test rules`. Beside each series that should fire is one that should not.
rule_files: [../../../../deploy/chart/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: nodes
    interval: 1m
    input_series:
      - {series: 'berth_leader', values: 1x30}
      - {series: 'up{job="berth-agent", node="down"}', values: 0x30}
      - {series: 'up{job="berth-agent", node="upgraded"}', values: 1x25 0x5}
      - {series: 'berth_accelerator_healthy{node="a", accelerator="gpu-0", pod="first"}', values: 0x27 stale}
      - {series: 'berth_accelerator_healthy{node="a", accelerator="gpu-0"}', values: _x28 0x2}
      - {series: 'berth_accelerator_healthy{node="a", accelerator="gpu-1"}', values: 1x28 0x2}
      - {series: 'berth_kubelet_call_failures_total{node="a", driver="dra.net", call="prepare"}', values: 0+1x30}
      - {series: 'berth_kubelet_call_failures_total{node="b", driver="dra.net", call="prepare"}', values: 0x25 1x5}
      - {series: 'berth_holder_share_exceeded_bytes{node="a", accelerator="gpu-2", namespace="n", pod="greedy"}', values: 1024x30}
      - {series: 'berth_holder_share_exceeded_bytes{node="a", accelerator="gpu-2", namespace="n", pod="modest"}', values: 0x30}
    promql_expr_test:
      - eval_time: 30m
        expr: &firing sum without (alertstate, severity, job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {value: 1, labels: '{alertname="BerthAgentDown", node="down"}'}
          - {value: 1, labels: '{alertname="BerthAcceleratorUnhealthy", node="a", accelerator="gpu-0"}'}
          - {value: 1, labels: '{alertname="BerthDeviceCallsFailing", node="a", driver="dra.net", call="prepare"}'}
          - {value: 1, labels: '{alertname="BerthShareExceeded", node="a", accelerator="gpu-2", namespace="n", pod="greedy"}'}

  - name: replicas
    interval: 1m
    input_series:
      - {series: 'berth_leader{job="berth-controller"}', values: 1x5 stale 1x10 stale}
      - {series: 'up{job="berth-controller", pod="first"}', values: 1x17 0x13}
      - {series: 'up{job="berth-controller", pod="second"}', values: 1x30}
    promql_expr_test:
      - {eval_time: 6m, expr: *firing, exp_samples: []}
      - eval_time: 30m
        expr: *firing
        exp_samples:
          - {value: 1, labels: '{alertname="BerthHasNoLeader"}'}
          - {value: 1, labels: '{alertname="BerthControllerDown", pod="first"}'}

  - name: queues
    interval: 1m
    input_series:
      - {series: 'berth_leader', values: 1x70}
      - {series: 'berth_idle_gpus', values: 3x70}
      - {series: 'kueue_cluster_queue_status{cluster_queue="stopped", status="pending"}', values: 1x70}
      - {series: 'kueue_cluster_queue_status{cluster_queue="stopped", status="active"}', values: 0x70}
      - {series: 'kueue_cluster_queue_status{cluster_queue="stalled", status="pending"}', values: 0x70}
      - {series: 'kueue_cluster_queue_status{cluster_queue="stalled", status="active"}', values: 1x70}
      - {series: 'kueue_cluster_queue_status{cluster_queue="busy", status="active"}', values: 1x70}
      - {series: 'kueue_pending_workloads{cluster_queue="stopped", status="inadmissible"}', values: 2x70}
      - {series: 'kueue_pending_workloads{cluster_queue="stalled", status="inadmissible"}', values: 2x70}
      - {series: 'kueue_pending_workloads{cluster_queue="busy", status="inadmissible"}', values: 2x70}
      - {series: 'kueue_reserving_active_workloads{cluster_queue="stopped"}', values: 0x70}
      - {series: 'kueue_reserving_active_workloads{cluster_queue="stalled"}', values: 0x70}
      - {series: 'kueue_reserving_active_workloads{cluster_queue="busy"}', values: 5x70}
    promql_expr_test:
      - eval_time: 70m
        expr: *firing
        exp_samples:
          - {value: 1, labels: '{alertname="BerthQueueInactive", cluster_queue="stopped"}'}
          - {value: 1, labels: '{alertname="BerthQueueStalled", cluster_queue="stalled"}'}
          - {value: 1, labels: '{alertname="BerthGpusIdle"}'}

  - name: idle GPUs that nobody waits for
    interval: 1m
    input_series:
      - {series: 'berth_leader', values: 1x70}
      - {series: 'berth_idle_gpus', values: 3x70}
      - {series: 'kueue_pending_workloads{cluster_queue="quiet", status="active"}', values: 0x70}
    promql_expr_test:
      - {eval_time: 70m, expr: *firing, exp_samples: []}

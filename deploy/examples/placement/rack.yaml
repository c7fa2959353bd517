# Two pods in one rack, each with four GPUs and their NICs, on the same rails. It needs the queues and rails one folder up.
apiVersion: batch/v1
kind: Job
metadata:
  name: rack-local
  labels: {kueue.x-k8s.io/queue-name: research-lq}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      annotations: {kueue.x-k8s.io/podset-required-topology: berth.dev/rack}
    spec:
      restartPolicy: Never
      resourceClaims: [{name: pairs, resourceClaimTemplateName: pairs-4}]
      containers:
        - name: main
          image: localhost/toolbox:dev
          command: [sh, -c, "echo /dev/nvidia? $(ls /sys/class/net)"]
          resources: {claims: [{name: pairs}]}

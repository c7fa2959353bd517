# Takes all of development's GPUs, by DRA, and a node's RDMA NICs.
apiVersion: batch/v1
kind: Job
metadata:
  name: research
  labels:
    kueue.x-k8s.io/queue-name: research-lq
spec:
  template:
    spec:
      restartPolicy: Never
      resourceClaims:
        - {name: gpus, resourceClaimTemplateName: eight-gpus}
        - {name: nics, resourceClaimTemplateName: all-rdma}
      containers:
        - name: main
          image: localhost/toolbox:dev
          command: [sh, -c, "echo /dev/nvidia*; echo $(ls /sys/class/net); nvidia-smi -L; sleep 15"]
          resources:
            requests: {cpu: 48, memory: 96Gi}
            claims: [{name: gpus}, {name: nics}]
---
# Shares development with research, so it waits.
apiVersion: batch/v1
kind: Job
metadata:
  name: eng
  labels:
    kueue.x-k8s.io/queue-name: eng-lq
spec:
  template:
    spec:
      restartPolicy: Never
      resourceClaims:
        - {name: gpus, resourceClaimTemplateName: two-gpus}
      containers:
        - name: main
          image: localhost/toolbox:dev
          command: [sh, -c, "echo /dev/nvidia*; echo $(ls /sys/class/net); nvidia-smi -L; sleep 2"]
          resources:
            requests: {cpu: 8, memory: 16Gi}
            claims: [{name: gpus}]
---
# Has its own quota. It asks by limit, which needs a node with the label berth.dev/layout=device-plugin.
apiVersion: batch/v1
kind: Job
metadata:
  name: prod
  labels:
    kueue.x-k8s.io/queue-name: prod-lq
spec:
  template:
    spec:
      restartPolicy: Never
      resourceClaims:
        - {name: nics, resourceClaimTemplateName: all-rdma}
      containers:
        - name: main
          image: localhost/toolbox:dev
          command: [sh, -c, "echo /dev/nvidia*; echo $(ls /sys/class/net); nvidia-smi -L; sleep 10"]
          resources:
            requests: {cpu: 64, memory: 256Gi}
            limits: {nvidia.com/gpu: 8}
            claims: [{name: nics}]

apiVersion: v2
name: berth
description: GPUs, RDMA NICs and job queues for Kubernetes
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.34.0-0"

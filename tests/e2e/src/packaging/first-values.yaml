# The defaults of the first release, which `helm upgrade --reuse-values` puts in place of today's. Never add to them.
image:
  repository: localhost/berth
  tag: dev
  pullPolicy: IfNotPresent
  pullSecrets: []
logLevel: ""
agent:
  driverRoots: [/, /run/nvidia/driver, /home/kubernetes/bin/nvidia]
  sysfsRoot: /sys
  kubeletDir: /var/lib/kubelet
  stateDir: /var/lib/berth
  hookDir: /var/lib/berth/bin
  healthPort: 9475
  metricsPort: 9476
  nodeSelector: {}
  tolerations:
    - operator: Exists
  resources:
    requests: {cpu: 20m, memory: 64Mi}
controller:
  replicas: 2
  certificateLifetimeSeconds: 7776000
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
queue:
  enabled: true
  config:
  kinds: {}
  topologyLevels: [topology.kubernetes.io/zone, berth.dev/block, berth.dev/rack, berth.dev/clique, kubernetes.io/hostname]
  visibility: true
fleet:
  waitForNodes: 10m
  kubeconfigVolume: {}
  allowUnsafeKubeconfigs: false
consolidation:
  enabled: false
  interval: 1m
  minAge: 45m
  podsPerNode: 3
  podsPerHour: 30
sizing:
  idleAfter: 30m
gpus:
  onDemand: true
  shares:
    slots: 4
    headroom: 1Gi
  health:
    ignoredXids: [13, 31, 43, 45, 68, 109]
    recoverySeconds: 60
  imexChannels: [0]
  reportSeconds: 120
layouts: {}
devicePlugin:
  config:
    default: ""
    map: {}
network:
  profile: auto
  pools: []
topology:
  nodes: []
  blockLabels:
    - cloud.google.com/gce-topology-block
    - topology.k8s.aws/network-node-layer-2
    - oci.oraclecloud.com/host.network_block_id
  rackLabels:
    - cloud.google.com/gce-topology-subblock
    - topology.k8s.aws/network-node-layer-3
    - oci.oraclecloud.com/host.rack_id

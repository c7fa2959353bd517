# Four T4s, which have no MIG, in a machine that reports no NUMA node.
machine: Google Compute Engine
cpus: 48
memoryGiB: 180
driver: {version: 570.172.08, cuda: 12080}
gpu:
  name: Tesla T4
  brand: Nvidia
  architecture: Turing
  computeCapability: [7, 5]
  memoryMiB: 15360
  pciDevice: 0x1eb8
nicModels:
  gvnic: {vendor: 0x1ae0, device: 0x0042, driver: gve, mtu: 1460}
pci:
  - path: pci0000:00
    nics:
      - {at: "0000:00:0c.0", name: eth0, model: gvnic}
    gpus: ["0000:00:04.0", "0000:00:05.0", "0000:00:06.0", "0000:00:07.0"]

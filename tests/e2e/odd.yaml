# A virtual machine that hides its PCI tree, with two RDMA NICs that have no link, and a card with a virtual function.
machine: Virtual Machine
cpus: 16
memoryGiB: 64
driver: {version: 570.172.08, cuda: 12080}
gpu: {name: Tesla T4, brand: Nvidia, architecture: Turing, computeCapability: [7, 5], memoryMiB: 15360, pciDevice: 0x1eb8}
nicModels:
  infiniband: {vendor: 0x15b3, device: 0x101c, driver: mlx5_core, rdma: true}
  card: {vendor: 0x8086, device: 0x1593, driver: ice, mtu: 1500}
  vf: {vendor: 0x8086, device: 0x1889, driver: iavf, mtu: 1500}
pci:
  - {path: "pci0001:00", gpus: ["0001:00:00.0"]}
  - {path: "pci0002:00", gpus: ["0002:00:00.0"]}
  - {path: "pci0101:00", nics: [{at: "0101:00:00.0", name: ib0, model: infiniband}]}
  - {path: "pci0102:00", nics: [{at: "0102:00:00.0", name: ib1, model: infiniband}]}
  - path: "pci0200:00"
    nics:
      - {at: "0200:00:00.0", name: card0, model: card}
      - {at: "0200:00:01.0", name: vf0, model: vf, of: card0}

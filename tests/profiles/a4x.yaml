# Google Cloud A4X: four GB200s in an NVLink domain that spans machines. No NIC shares a PCIe root with a GPU.
machine: Google Compute Engine
cpus: 140
memoryGiB: 884
labels:
  cloud.google.com/gce-topology-block: block-1
  cloud.google.com/gce-topology-subblock: subblock-1
driver: {version: 570.172.08, cuda: 12080}
gpu:
  name: NVIDIA GB200
  brand: Nvidia
  architecture: Blackwell
  computeCapability: [10, 0]
  memoryMiB: 189471
  pciDevice: 0x2941
  mig:
    - {id: 19, name: 1g.23gb, memoryMiB: 22528, multiprocessors: 18}
    - {id: 20, name: 1g.23gb+me, memoryMiB: 22528, multiprocessors: 18}
    - {id: 15, name: 1g.47gb, memoryMiB: 46848, multiprocessors: 30}
    - {id: 14, name: 2g.47gb, memoryMiB: 46848, multiprocessors: 36}
    - {id: 9, name: 3g.93gb, memoryMiB: 94208, multiprocessors: 70}
    - {id: 5, name: 4g.93gb, memoryMiB: 94208, multiprocessors: 72}
    - {id: 0, name: 7g.186gb, memoryMiB: 188928, multiprocessors: 152}
  addressingMode: ATS
  fabric: {cluster: 1, clique: 32766}
nicModels:
  gvnic: {vendor: 0x1ae0, device: 0x0042, driver: gve, mtu: 1460}
  connectx7-vf: {vendor: 0x15b3, device: 0x101e, driver: mlx5_core, mtu: 8896, rdma: true}
pci:
  - {path: "pci0008:00/0008:00:00.0", numa: 0, gpus: ["0008:06:00.0"]}
  - {path: "pci0009:00/0009:00:00.0", numa: 0, gpus: ["0009:06:00.0"]}
  - {path: "pci0018:00/0018:00:00.0", numa: 1, gpus: ["0018:06:00.0"]}
  - {path: "pci0019:00/0019:00:00.0", numa: 1, gpus: ["0019:06:00.0"]}
  - path: pci0000:00
    numa: 0
    nics:
      - {at: "0000:00:0c.0", name: eth0, model: gvnic}
  - path: pci0000:00/0000:00:00.0
    numa: 0
    nics:
      - {at: "0000:03:00.0", name: gpu0rdma0, model: connectx7-vf}
  - path: pci0002:00/0002:00:00.0
    numa: 0
    nics:
      - {at: "0002:03:00.0", name: gpu1rdma0, model: connectx7-vf}
  - path: pci0010:00/0010:00:00.0
    numa: 1
    nics:
      - {at: "0010:03:00.0", name: gpu2rdma0, model: connectx7-vf}
  - path: pci0012:00/0012:00:00.0
    numa: 1
    nics:
      - {at: "0012:03:00.0", name: gpu3rdma0, model: connectx7-vf}

# Eight A100s, four on each socket, and no data NIC.
machine: Google Compute Engine
cpus: 96
memoryGiB: 680
driver: {version: 570.172.08, cuda: 12080}
gpu:
  name: NVIDIA A100-SXM4-40GB
  brand: Nvidia
  architecture: Ampere
  computeCapability: [8, 0]
  memoryMiB: 40960
  pciDevice: 0x20b0
  mig:
    - {id: 19, name: 1g.5gb, memoryMiB: 4864, multiprocessors: 14}
    - {id: 20, name: 1g.5gb+me, memoryMiB: 4864, multiprocessors: 14}
    - {id: 15, name: 1g.10gb, memoryMiB: 9984, multiprocessors: 14}
    - {id: 14, name: 2g.10gb, memoryMiB: 9984, multiprocessors: 28}
    - {id: 9, name: 3g.20gb, memoryMiB: 20096, multiprocessors: 42}
    - {id: 5, name: 4g.20gb, memoryMiB: 20096, multiprocessors: 56}
    - {id: 0, name: 7g.40gb, memoryMiB: 40320, multiprocessors: 98}
nicModels:
  gvnic: {vendor: 0x1ae0, device: 0x0042, driver: gve, mtu: 1460}
pci:
  - path: pci0000:00
    numa: 0
    nics:
      - {at: "0000:00:0c.0", name: eth0, model: gvnic}
    gpus: ["0000:00:04.0", "0000:00:05.0", "0000:00:06.0", "0000:00:07.0"]
  - path: pci0000:80
    numa: 1
    gpus: ["0000:80:00.0", "0000:80:01.0", "0000:80:02.0", "0000:80:03.0"]

# Google Cloud A3 Mega: two H100s and two data NICs behind each switch. No RDMA.
machine: Google Compute Engine
cpus: 208
memoryGiB: 1872
labels:
  cloud.google.com/gce-topology-block: block-1
  cloud.google.com/gce-topology-subblock: subblock-1
driver: {version: 570.172.08, cuda: 12080}
gpu:
  name: NVIDIA H100 80GB HBM3
  brand: Nvidia
  architecture: Hopper
  computeCapability: [9, 0]
  memoryMiB: 81559
  pciDevice: 0x2330
  mig:
    - {id: 19, name: 1g.10gb, memoryMiB: 9984, multiprocessors: 16}
    - {id: 20, name: 1g.10gb+me, memoryMiB: 9984, multiprocessors: 16}
    - {id: 15, name: 1g.20gb, memoryMiB: 20096, multiprocessors: 26}
    - {id: 14, name: 2g.20gb, memoryMiB: 20096, multiprocessors: 32}
    - {id: 9, name: 3g.40gb, memoryMiB: 40448, multiprocessors: 60}
    - {id: 5, name: 4g.40gb, memoryMiB: 40448, multiprocessors: 64}
    - {id: 0, name: 7g.80gb, memoryMiB: 81152, multiprocessors: 132}
  addressingMode: HMM
  fabric: {cluster: 0, clique: 0}
nicModels:
  gvnic: {vendor: 0x1ae0, device: 0x0042, driver: gve, mtu: 1460}
  gvnic-data: {vendor: 0x1ae0, device: 0x0042, driver: gve, mtu: 8244}
pci:
  - path: pci0000:00
    numa: 0
    nics:
      - {at: "0000:00:0c.0", name: eth0, model: gvnic}
  - path: pci0000:00/0000:00:01.0/0000:02:00.0
    numa: 0
    gpus: ["0000:03:00.0/0000:04:00.0", "0000:03:01.0/0000:05:00.0"]
    nics:
      - {at: "0000:03:02.0/0000:06:00.0", name: enp6s0, model: gvnic-data}
      - {at: "0000:03:03.0/0000:07:00.0", name: enp7s0, model: gvnic-data}
  - path: pci0000:00/0000:00:02.0/0000:09:00.0
    numa: 0
    gpus: ["0000:0a:00.0/0000:0b:00.0", "0000:0a:01.0/0000:0c:00.0"]
    nics:
      - {at: "0000:0a:02.0/0000:0d:00.0", name: enp13s0, model: gvnic-data}
      - {at: "0000:0a:03.0/0000:0e:00.0", name: enp14s0, model: gvnic-data}
  - path: pci0000:80/0000:80:01.0/0000:82:00.0
    numa: 1
    gpus: ["0000:83:00.0/0000:84:00.0", "0000:83:01.0/0000:85:00.0"]
    nics:
      - {at: "0000:83:02.0/0000:86:00.0", name: enp134s0, model: gvnic-data}
      - {at: "0000:83:03.0/0000:87:00.0", name: enp135s0, model: gvnic-data}
  - path: pci0000:80/0000:80:02.0/0000:89:00.0
    numa: 1
    gpus: ["0000:8a:00.0/0000:8b:00.0", "0000:8a:01.0/0000:8c:00.0"]
    nics:
      - {at: "0000:8a:02.0/0000:8d:00.0", name: enp141s0, model: gvnic-data}
      - {at: "0000:8a:03.0/0000:8e:00.0", name: enp142s0, model: gvnic-data}

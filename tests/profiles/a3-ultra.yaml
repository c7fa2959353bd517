# Google Cloud A3 Ultra: two H200s and two RDMA NICs behind each of four switches.
machine: Google Compute Engine
cpus: 224
memoryGiB: 2952
labels:
  cloud.google.com/gce-topology-block: block-1
  cloud.google.com/gce-topology-subblock: subblock-1
driver: {version: 570.172.08, cuda: 12080}
gpu:
  name: NVIDIA H200
  brand: Nvidia
  architecture: Hopper
  computeCapability: [9, 0]
  memoryMiB: 143771
  pciDevice: 0x2335
  mig:
    - {id: 19, name: 1g.18gb, memoryMiB: 16384, multiprocessors: 16}
    - {id: 20, name: 1g.18gb+me, memoryMiB: 16384, multiprocessors: 16}
    - {id: 15, name: 1g.35gb, memoryMiB: 33280, multiprocessors: 26}
    - {id: 14, name: 2g.35gb, memoryMiB: 33280, multiprocessors: 32}
    - {id: 9, name: 3g.71gb, memoryMiB: 71424, multiprocessors: 60}
    - {id: 5, name: 4g.71gb, memoryMiB: 71424, multiprocessors: 64}
    - {id: 0, name: 7g.141gb, memoryMiB: 143360, multiprocessors: 132}
  addressingMode: HMM
  fabric: {cluster: 0, clique: 0}
nicModels:
  gvnic: {vendor: 0x1ae0, device: 0x0042, driver: gve, mtu: 1460}
  connectx7-vf: {vendor: 0x15b3, device: 0x101e, driver: mlx5_core, mtu: 8896, rdma: true}
pci:
  - path: pci0000:00
    numa: 0
    nics:
      - {at: "0000:00:0c.0", name: eth0, model: gvnic}
      - {at: "0000:00:0d.0", name: eth1, model: gvnic}
  - path: pci0000:8c/0000:8c:00.0/0000:8d:00.0
    numa: 0
    gpus: ["0000:8e:00.0/0000:8f:00.0", "0000:8e:01.0/0000:90:00.0"]
    nics:
      - {at: "0000:8e:02.0/0000:91:00.0", name: gpu0rdma0, model: connectx7-vf}
      - {at: "0000:8e:03.0/0000:92:00.0", name: gpu1rdma0, model: connectx7-vf}
  - path: pci0000:93/0000:93:00.0/0000:94:00.0
    numa: 0
    gpus: ["0000:95:00.0/0000:96:00.0", "0000:95:01.0/0000:97:00.0"]
    nics:
      - {at: "0000:95:02.0/0000:98:00.0", name: gpu2rdma0, model: connectx7-vf}
      - {at: "0000:95:03.0/0000:99:00.0", name: gpu3rdma0, model: connectx7-vf}
  - path: pci0000:c1/0000:c1:00.0/0000:c2:00.0
    numa: 1
    gpus: ["0000:c3:00.0/0000:c4:00.0", "0000:c3:01.0/0000:c5:00.0"]
    nics:
      - {at: "0000:c3:02.0/0000:c6:00.0", name: gpu4rdma0, model: connectx7-vf}
      - {at: "0000:c3:03.0/0000:c7:00.0", name: gpu5rdma0, model: connectx7-vf}
  - path: pci0000:c8/0000:c8:00.0/0000:c9:00.0
    numa: 1
    gpus: ["0000:ca:00.0/0000:cb:00.0", "0000:ca:01.0/0000:cc:00.0"]
    nics:
      - {at: "0000:ca:02.0/0000:cd:00.0", name: gpu6rdma0, model: connectx7-vf}
      - {at: "0000:ca:03.0/0000:ce:00.0", name: gpu7rdma0, model: connectx7-vf}

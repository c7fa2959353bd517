# Google Cloud TPU v6e: four chips bound to VFIO, and two plain NICs besides the uplink.
machine: Google Compute Engine
cpus: 180
memoryGiB: 720
labels:
  cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
  cloud.google.com/gke-tpu-topology: 2x2
  cloud.google.com/gke-accelerator-count: "4"
nicModels:
  gvnic: {vendor: 0x1ae0, device: 0x0042, driver: gve, mtu: 1460}
pci:
  - path: pci0000:00
    numa: 0
    nics:
      - {at: "0000:00:0c.0", name: eth0, model: gvnic}
      - {at: "0000:00:0d.0", name: eth1, model: gvnic}
      - {at: "0000:00:0e.0", name: eth2, model: gvnic}
    tpus: ["0000:00:04.0", "0000:00:05.0", "0000:00:06.0", "0000:00:07.0"]

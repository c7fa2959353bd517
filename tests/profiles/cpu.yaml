# No accelerator, and no NIC but the uplink.
machine: Google Compute Engine
cpus: 32
memoryGiB: 128
nicModels:
  gvnic: {vendor: 0x1ae0, device: 0x0042, driver: gve, mtu: 1460}
pci:
  - path: pci0000:00
    numa: 0
    nics:
      - {at: "0000:00:0c.0", name: eth0, model: gvnic}

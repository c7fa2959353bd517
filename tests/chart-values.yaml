# All that differs on mock machines: where the hardware is found.
agent:
  driverRoots: [/var/lib/berth-machine/driver]
  sysfsRoot: /var/lib/berth-machine/sys

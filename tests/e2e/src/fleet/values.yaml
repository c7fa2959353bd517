# Three clusters share two cores.
controller: {replicas: 1}

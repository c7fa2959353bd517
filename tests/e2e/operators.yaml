# For the cluster on which the tests play the job operators.
queue:
  config:
    waitForPodsReady: {recoveryTimeout: 2s, requeuingStrategy: {backoffBaseSeconds: 1}}
  kinds:
    example.com/render:
      apiVersion: example.com/v1
      kind: Render
      plural: renders
      suspend: spec.paused
      podSets:
        - {at: spec, template: pod, count: it.frames / 100}
      active: job.status.state == 'Rendering'
      succeeded: job.status.state == 'Done'

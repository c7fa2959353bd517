# Seconds in place of minutes. Consolidation is as the chart has it: off.
consolidation: {interval: 1s, minAge: 3s}
gpus: {reportSeconds: 1}
sizing: {idleAfter: 5s}

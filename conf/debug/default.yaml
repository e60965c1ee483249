# @package _global_
# One process and plain PyTorch, for a debugger. A gradient that is not finite names its source.
compile: false
trainer:
  accelerator: cpu
  devices: 1
  detect_anomaly: true

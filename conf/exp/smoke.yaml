# @package _global_
# Seconds long, yet large enough for the kernel to pay on every pruned layer.
name: smoke
model:
  depth: 1
data:
  context: 32
  eval_windows: 32
trainer:
  steps: 20
  batch_size: 32
  log_every: 5
  eval_every: 0.5
  snapshot_every: 0.25
  checkpoint_every: 0.5

# @package _global_
# A byte-level GPT on Python source, with 2:4t and SR-STE. About two minutes on two cores.
name: quickstart
data:
  context: 64
trainer:
  steps: 500
  batch_size: 32
  clip_norm: 1.0

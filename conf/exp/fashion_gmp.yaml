# @package _global_
# Pruning over time: LeNet-300-100 along a cubic ramp to 90%.
defaults:
  - fashion_dense
  - override /method: gmp

name: fashion_gmp
pattern: unstructured
sparsity: 0.9
model:
  hidden: [300, 100]
trainer:
  steps: 1000
  batch_size: 256

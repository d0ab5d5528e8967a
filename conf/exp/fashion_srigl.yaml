# @package _global_
# Dynamic sparsity: LeNet-300-100 at 90%, with the same fan-in for every neuron of a layer.
defaults:
  - fashion_dense
  - override /method: srigl

name: fashion_srigl
pattern: fan_in
sparsity: 0.9
allocation: erk
model:
  hidden: [300, 100]
trainer:
  steps: 1000
  batch_size: 256

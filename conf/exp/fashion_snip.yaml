# @package _global_
# Pruning at initialisation: LeNet-300-100 keeps the 2% of its weights that SNIP ranks highest.
defaults:
  - fashion_dense
  - override /method: snip

name: fashion_snip
pattern: unstructured
sparsity: 0.98
allocation: global
model:
  hidden: [300, 100]
trainer:
  steps: 1000
  batch_size: 256

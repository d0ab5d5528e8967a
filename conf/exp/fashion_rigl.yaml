# @package _global_
# fashion_dense, with 90% of its hidden weights gone from the start, and RigL moving the rest.
defaults:
  - fashion_dense
  - override /method: rigl

name: fashion_rigl
pattern: unstructured
sparsity: 0.9
allocation: erk

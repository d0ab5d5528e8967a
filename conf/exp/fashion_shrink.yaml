# @package _global_
# The MLP is trained, loses three quarters of its hidden neurons, and is fine-tuned.
defaults:
  - fashion_dense

name: fashion_shrink
shrink:
  at: 0.6
  sparsity: 0.75

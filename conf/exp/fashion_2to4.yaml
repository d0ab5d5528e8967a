# @package _global_
# fashion_dense, with its hidden layers under 2:4t and SR-STE.
defaults:
  - fashion_dense
  - override /method: sr_ste

name: fashion_2to4

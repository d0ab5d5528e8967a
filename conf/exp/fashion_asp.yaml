# @package _global_
# Fixed masks: LeNet-300-100 is trained, pruned to 2:4 and trained again.
defaults:
  - fashion_dense
  - override /method: asp

name: fashion_asp
pattern: "2:4"
model:
  hidden: [300, 100]
trainer:
  steps: 1000
  batch_size: 256

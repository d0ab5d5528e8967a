# @package _global_
# An MLP on Fashion-MNIST for 20 epochs: the baseline for fashion_2to4.
defaults:
  - override /model: mlp
  - override /data: fashion_mnist
  - override /task: classification
  - override /method: dense

name: fashion_dense
model:
  dropout: 0.1
task:
  label_smoothing: 0.1
trainer:
  steps: 1080
  batch_size: 1024

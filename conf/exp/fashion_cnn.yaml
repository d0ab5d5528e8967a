# @package _global_
# A small CNN on Fashion-MNIST for three epochs, under 2:4t and SR-STE.
defaults:
  - override /model: cnn
  - override /data: fashion_mnist
  - override /task: classification

name: fashion_cnn
exclude: [stem, head]
model:
  widths: [32, 64, 128, 128]
trainer:
  steps: 1290
  batch_size: 128

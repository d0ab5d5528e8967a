# @package _global_
# Pruning after training: a small GPT trains dense, and SparseGPT prunes it after the last step.
defaults:
  - quickstart
  - override /method: sparsegpt
  - override /schedule: one_shot

name: gpt_sparsegpt
pattern: "2:4"
schedule:
  at: 1.0
model:
  width: 128
trainer:
  steps: 300
  batch_size: 16

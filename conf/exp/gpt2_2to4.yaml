# @package _global_
# Pretrained GPT-2 is pruned to 2:4, with its perplexity before and after. Raise trainer.steps to
# fine-tune it under that mask.
defaults:
  - override /model: causal_lm
  - override /data: text
  - override /method: magnitude

name: gpt2_2to4
pattern: "2:4"
exclude: lm_head
data:
  tokenizer: ${model.name}
  context: 256
  eval_windows: 16
optimizer:
  lr: 1.0e-4
trainer:
  steps: 0
  eval_before: true
  batch_size: 4
  calibration_batches: 4
  clip_norm: 1.0
  compare_dense: false

# @package _global_
# N:M training: a small GPT under 2:4 and S-STE.
defaults:
  - quickstart
  - override /method: s_ste

name: gpt_s_ste
pattern: "2:4"
model:
  width: 128
trainer:
  steps: 300
  batch_size: 16

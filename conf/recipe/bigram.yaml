# @package _global_
# A table of logits, with a row for each character.
defaults:
  - override /model: bigram
  - override /data: shakespeare
  - override /optim: adamw

seed: 1
data:
  tokenizer: char
  block_size: 8
  batch_size: 32
optim:
  lr: 0.001
  schedule: constant
  warmup_steps: 0
  decay_fraction: 0.8
  final_lr_fraction: 0.0
  betas: [0.9, 0.999]
  weight_decay: 0.01
  decay_vectors: true
trainer:
  max_steps: 10000
  max_tokens: null
  gradient_clip_val: null
  precision: 32-true

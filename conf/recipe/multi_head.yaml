# @package _global_
# As single_head, with four heads of width 8.
defaults:
  - override /model: multi_head
  - override /data: shakespeare
  - override /optim: adamw

seed: 1
model:
  n_embd: 32
  n_head: 4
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
  max_steps: 5000
  max_tokens: null
  gradient_clip_val: null
  precision: 32-true

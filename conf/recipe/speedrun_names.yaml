# @package _global_
# makemore's loss on names in the least time.
defaults:
  - override /model: gpt
  - override /data: names
  - override /optim: muon

seed: 1
model:
  n_layer: 1
  n_head: 2
  n_embd: 64
  mlp_ratio: 2
  dropout: 0.0
  attention_dropout: 0.0
  bias: false
  tie_weights: false
  norm: rmsnorm
  norm_gain: false
  final_norm: true
  activation: relu2
  position: rope
  qk_norm: false
  init: normal
  init_std: 0.08
  embedding_std: 0.5
  zero_init: true
  ngram_rows: [841, 8192, 8192]
  ngram_dropout: 0.0
data:
  tokenizer: char
  block_size: 16
  batch_size: 256
optim:
  lr: 0.05
  schedule: hold_decay
  warmup_steps: 0
  decay_fraction: 0.8
  final_lr_fraction: 0.0
  momentum: 0.85
  iterations: 3
  weight_decay: 0.0
  betas: [0.7, 0.99]
  embedding_lr_scale: 1.0
  embedding_decay: 0.0
  head_lr_scale: 0.4
trainer:
  max_steps: 90
  max_tokens: null
  gradient_clip_val: null
  precision: 32-true

# @package _global_
# nanoGPT's CPU loss in the least time, within its 804,096 parameters.
# Nearly all of them are in n-gram tables.
defaults:
  - override /model: gpt
  - override /data: shakespeare
  - override /optim: muon

seed: 1
model:
  n_layer: 1
  n_head: 1
  n_embd: 32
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
  init_std: 0.1
  embedding_std: 0.5
  zero_init: true
  ngram_rows: [4356, 8000, 11000]
  ngram_dropout: 0.0
data:
  tokenizer: char
  block_size: 128
  batch_size: 16
optim:
  lr: 0.08
  schedule: hold_decay
  warmup_steps: 0
  decay_fraction: 0.8
  final_lr_fraction: 0.0
  momentum: 0.85
  iterations: 3
  weight_decay: 0.0
  betas: [0.5, 0.99]
  embedding_lr_scale: 2.0
  embedding_decay: 0.0
  head_lr_scale: 0.6
trainer:
  max_steps: 56
  max_tokens: null
  gradient_clip_val: null
  precision: 32-true

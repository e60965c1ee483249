# @package _global_
# nanoGPT's CPU loss in the least time, with a plain transformer: no n-gram tables.
defaults:
  - override /model: gpt
  - override /data: shakespeare
  - override /optim: muon

seed: 1
model:
  n_layer: 2
  n_head: 2
  n_embd: 64
  mlp_ratio: 4
  dropout: 0.0
  attention_dropout: 0.0
  bias: false
  tie_weights: false
  norm: rmsnorm
  norm_gain: false
  final_norm: true
  activation: swiglu
  position: rope
  qk_norm: false
  init: normal
  init_std: 0.1
  embedding_std: 0.05
  zero_init: true
  ngram_rows: []
  ngram_dropout: 0.0
data:
  tokenizer: char
  block_size: 32
  batch_size: 48
optim:
  lr: 0.04
  schedule: hold_decay
  warmup_steps: 0
  decay_fraction: 0.8
  final_lr_fraction: 0.0
  momentum: 0.85
  iterations: 4
  weight_decay: 0.02
  betas: [0.7, 0.99]
  embedding_lr_scale: 2.0
  embedding_decay: 0.0
  head_lr_scale: 0.5
trainer:
  max_steps: 240
  max_tokens: null
  gradient_clip_val: null
  precision: 32-true

# @package _global_
# The loss of nanoGPT's GPU recipe, in the time of its CPU recipe.
defaults:
  - override /model: gpt
  - override /data: shakespeare
  - override /optim: muon

seed: 1
model:
  n_layer: 3
  n_head: 2
  n_embd: 96
  mlp_ratio: 3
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
  init_std: 0.06
  embedding_std: 0.5
  zero_init: true
  ngram_rows: [4356, 16384, 32768]
  ngram_dropout: 0.3
data:
  tokenizer: char
  block_size: 256
  batch_size: 8
optim:
  lr: 0.02
  schedule: hold_decay
  warmup_steps: 0
  decay_fraction: 0.8
  final_lr_fraction: 0.0
  momentum: 0.9
  iterations: 4
  weight_decay: 0.05
  betas: [0.7, 0.99]
  embedding_lr_scale: 3.0
  embedding_decay: 0.1
  head_lr_scale: 0.3
trainer:
  max_steps: 2000
  max_tokens: null
  gradient_clip_val: null
  precision: bf16-native
  val_check_interval: 1000

# @package _global_
# Three blocks of width 32, with PyTorch's own initialisation and AdamW settings.
defaults:
  - override /model: gpt
  - override /data: shakespeare
  - override /optim: adamw

seed: 1
model:
  n_layer: 3
  n_head: 4
  n_embd: 32
  mlp_ratio: 4
  dropout: 0.0
  attention_dropout: 0.0
  bias: true
  tie_weights: false
  norm: layernorm
  norm_gain: true
  final_norm: true
  activation: relu
  position: learned
  qk_norm: false
  init: torch
  init_std: 0.02
  embedding_std: 0.02
  zero_init: false
  ngram_rows: []
  ngram_dropout: 0.0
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

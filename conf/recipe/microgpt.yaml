# @package _global_
# Andrej Karpathy's microgpt: 3,648 parameters, and one name in each step.
defaults:
  - override /model: gpt
  - override /data: names
  - override /optim: adamw

seed: 42
model:
  n_layer: 1
  n_head: 4
  n_embd: 16
  mlp_ratio: 4
  dropout: 0.0
  attention_dropout: 0.0
  bias: false
  tie_weights: true
  norm: rmsnorm
  norm_gain: false
  final_norm: false
  activation: relu2
  position: learned
  qk_norm: false
  init: normal
  init_std: 0.02
  embedding_std: 0.02
  zero_init: true
  ngram_rows: []
  ngram_dropout: 0.0
data:
  tokenizer: char
  block_size: 8
  batch_size: 1
optim:
  lr: 0.01
  schedule: linear
  warmup_steps: 0
  decay_fraction: 0.8
  final_lr_fraction: 0.0
  betas: [0.9, 0.95]
  weight_decay: 0.0
  decay_vectors: false
trainer:
  max_steps: 1000
  max_tokens: null
  gradient_clip_val: null
  precision: 32-true

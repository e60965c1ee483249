# @package _global_
# The settings of nanoGPT's README for a CPU: 804,096 parameters.
defaults:
  - override /model: gpt
  - override /data: shakespeare
  - override /optim: adamw

seed: 1
model:
  n_layer: 4
  n_head: 4
  n_embd: 128
  mlp_ratio: 4
  dropout: 0.0
  attention_dropout: 0.0
  bias: false
  tie_weights: true
  norm: layernorm
  norm_gain: true
  final_norm: true
  activation: gelu
  position: learned
  qk_norm: false
  init: gpt2
  init_std: 0.02
  embedding_std: 0.02
  zero_init: false
  ngram_rows: []
  ngram_dropout: 0.0
data:
  tokenizer: char
  block_size: 64
  batch_size: 12
optim:
  lr: 0.001
  schedule: cosine
  warmup_steps: 100
  decay_fraction: 0.8
  final_lr_fraction: 0.1
  betas: [0.9, 0.99]
  weight_decay: 0.1
  decay_vectors: false
trainer:
  max_steps: 2000
  max_tokens: null
  gradient_clip_val: 1.0
  precision: 32-true

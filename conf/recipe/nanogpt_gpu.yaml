# @package _global_
# nanoGPT's Shakespeare settings for a GPU. It overfits, so use the best checkpoint.
defaults:
  - override /model: gpt
  - override /data: shakespeare
  - override /optim: adamw

seed: 1
model:
  n_layer: 6
  n_head: 6
  n_embd: 384
  mlp_ratio: 4
  dropout: 0.2
  attention_dropout: 0.2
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
  block_size: 256
  batch_size: 64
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
  max_steps: 5000
  max_tokens: null
  gradient_clip_val: 1.0
  precision: auto
  val_check_interval: 250

# @package _global_
# GPT-2, fine-tuned on Shakespeare. init_from=distilbert/distilgpt2 is quicker. Whichever model
# init_from names brings its own shape and tokenizer; only the dropouts stay as they are here.
defaults:
  - override /model: gpt
  - override /data: shakespeare
  - override /optim: adamw

seed: 1
init_from: openai-community/gpt2
model:
  n_layer: 12
  n_head: 12
  n_embd: 768
  mlp_ratio: 4
  dropout: 0.0
  attention_dropout: 0.0
  bias: true
  tie_weights: true
  norm: layernorm
  norm_gain: true
  final_norm: true
  activation: gelu_tanh
  position: learned
  qk_norm: false
  init: gpt2
  init_std: 0.02
  embedding_std: 0.02
  zero_init: false
  ngram_rows: []
  ngram_dropout: 0.0
data:
  tokenizer: pretrained
  tokenizer_name: openai-community/gpt2
  block_size: 256
  batch_size: 8
optim:
  lr: 0.0001
  schedule: hold_decay
  warmup_steps: 10
  decay_fraction: 0.8
  final_lr_fraction: 0.0
  betas: [0.9, 0.99]
  weight_decay: 0.1
  decay_vectors: false
trainer:
  max_steps: 200
  max_tokens: null
  gradient_clip_val: 1.0
  precision: auto

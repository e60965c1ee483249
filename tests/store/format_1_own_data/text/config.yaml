model:
  name: gpt
  n_layer: 1
  n_head: 2
  n_embd: 4
  mlp_ratio: 4.0
  dropout: 0.0
  attention_dropout: 0.0
  bias: false
  tie_weights: false
  norm: rmsnorm
  norm_gain: false
  final_norm: true
  activation:
    _target_: own_layer.Twice
  position: rope
  qk_norm: false
  init: normal
  init_std: 0.05
  embedding_std: 0.05
  zero_init: true
  ngram_rows: []
  ngram_dropout: 0.0
data:
  name: text
  path: /corpora/text.txt
  val_path: null
  column: null
  encoding: utf-8
  tokenizer: char
  vocab_size: 1024
  tokenizer_name: null
  block_size: 8
  batch_size: 4
optim:
  name: muon
  lr: 0.045
  schedule: hold_decay
  warmup_steps: 0
  decay_fraction: 0.8
  final_lr_fraction: 0.0
  momentum: 0.85
  iterations: 4
  weight_decay: 0.02
  betas:
  - 0.7
  - 0.99
  embedding_lr_scale: 2.0
  embedding_decay: 0.0
  head_lr_scale: 0.5
trainer:
  max_steps: 10
  max_tokens: null
  gradient_clip_val: null
  precision: 32-true
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  threads: 1
  accumulate_grad_batches: 1
  val_check_interval: 10
  log_every_n_steps: 2
  checkpoint_seconds: 60.0
  strided_score: false
logger:
  name: none
seed: 1
compile: false
recipe: null
init_from: null
out: /corpora/text
accept_code_change: false
trust_code: false

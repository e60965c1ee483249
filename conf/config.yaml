# The defaults. docs/config.md explains every key; `--cfg job` prints what a command would use.
defaults:
  - _self_
  - model: gpt
  - data: shakespeare
  - optim: muon
  - logger: none
  - callbacks: none
  - recipe: null
  - size: null
  - experiment: null
  - debug: null
  - application

objective: cross_entropy # or your own module.function
seed: 1
compile: auto
out: null
init_from: null
accept_code_change: false
trust_code: false

data:
  path: null
  val_path: null
  column: null
  encoding: utf-8
  split: spread # tail
  overlap: remove # keep
  tokenizer: char
  vocab_size: 1024 # of tokenizer=bpe
  tokenizer_name: null # of tokenizer=pretrained
  block_size: auto

optim:
  lr: 0.003
  schedule: hold_decay
  warmup_steps: 0
  decay_fraction: 0.8
  final_lr_fraction: 0.0

trainer:
  max_steps: auto # 800, or fewer on a small corpus
  max_tokens: null
  gradient_clip_val: null
  precision: auto
  accelerator: auto
  devices: auto
  num_nodes: auto
  strategy: auto
  threads: auto
  accumulate_grad_batches: 1
  val_check_interval: auto
  log_every_n_steps: 10
  checkpoint_seconds: 60
  strided_score: false

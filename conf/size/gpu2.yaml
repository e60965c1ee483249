# @package _global_
model: { n_embd: 256, n_layer: 6, n_head: 4 }
trainer: { max_steps: 2000 }

# @package _global_
model: { n_embd: 128, n_layer: 4, n_head: 4 }
trainer: { max_steps: 1000 }

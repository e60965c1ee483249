# @package _global_
model: { n_embd: 32, n_layer: 2, n_head: 2 }
trainer: { max_steps: 300 }

# @package _global_
model: { n_embd: 64, n_layer: 3, n_head: 2 }
trainer: { max_steps: 450 }

# @package _global_
model: { n_embd: 16, n_layer: 1, n_head: 1 }
trainer: { max_steps: 200 }

# @package _global_
model: { n_embd: 512, n_layer: 8, n_head: 8 }
trainer: { max_steps: 4000 }

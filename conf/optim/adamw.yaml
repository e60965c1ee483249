name: adamw
lr: 0.003
warmup_steps: 20
betas: [0.9, 0.99]
weight_decay: 0.1
decay_vectors: false # whether biases and gains decay too

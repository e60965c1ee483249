name: mlp
window: 8
n_embd: 32
n_hidden: 512
dropout: 0.0

name: lstm
n_layer: 1
n_embd: 160
dropout: 0.0

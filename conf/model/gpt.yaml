name: gpt
n_layer: 3
n_head: 2
n_embd: 64
mlp_ratio: 4
dropout: 0.0
attention_dropout: 0.0
bias: false
tie_weights: false
norm: rmsnorm # layernorm, none, or your own module.Class
norm_gain: false
final_norm: true
activation: relu2 # gelu, gelu_tanh, relu, swiglu, or your own module.Class
position: rope # learned, none
qk_norm: false
init: normal # gpt2, torch
init_std: 0.05
embedding_std: 0.05
zero_init: true
ngram_rows: [] # the most rows of the tables for pairs, triples and so on
ngram_dropout: 0.0

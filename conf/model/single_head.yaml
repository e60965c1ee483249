name: single_head
n_embd: 64
n_head: 1

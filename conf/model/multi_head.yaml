name: multi_head
n_embd: 64
n_head: 4

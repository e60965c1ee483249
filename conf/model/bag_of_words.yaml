name: bag_of_words
n_embd: 64

# Token ids in .bin or .npy files: data.path=FILE, DIRECTORY or GLOB.
name: tokens
batch_size: 32
split: tail
tokenizer: none # pretrained or byte, to sample text and report bits per byte
vocab_size: null # required with tokenizer=none

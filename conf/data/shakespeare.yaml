name: shakespeare
batch_size: 32
split: tail

name: names
batch_size: 192

name: pydoc
batch_size: 32
split: tail

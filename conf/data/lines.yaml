# Items of your own, one on each line: data.path=FILE, DIRECTORY or GLOB.
name: lines
batch_size: 64

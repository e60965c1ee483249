# A running text of your own: data.path=FILE, DIRECTORY or GLOB.
name: text
batch_size: 32

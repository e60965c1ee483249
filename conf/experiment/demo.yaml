# Does a small GPT need positions, and does its norm matter? Needs no download.
settings:
  data: pydoc
  data.block_size: 32
  data.batch_size: 16
  model.n_layer: 2
  model.n_embd: 32
  trainer.max_steps: 200
arms:
  baseline: {}
  no_positions: { model.position: none }
  layernorm: { model.norm: layernorm }
compare:
  margin: 0.05
  min_seeds: 5 # for speed; the verdict states the failure rate that this cannot exclude
  max_seeds: 12

# @package _global_
# A fast dev run: one step and one validation, and nothing is kept.
trainer:
  fast_dev_run: true

# @package _global_
# Where do 100 steps spend their time?
trainer:
  fast_dev_run: 100
  profiler: simple

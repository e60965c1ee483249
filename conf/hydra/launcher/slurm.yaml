# `submitit_slurm` with settings that suit gptlab. docs/clusters.md explains them.
defaults:
  - submitit_slurm

name: gptlab
timeout_min: 240
signal_delay_s: 120 # a job is warned this long before its time is up, and saves
max_num_timeout: 20 # and is requeued, at most this often
array_parallelism: 64
stderr_to_stdout: true

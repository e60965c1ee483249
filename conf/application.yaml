# The settings of a whole command. A run directory holds all there is, so Hydra writes no files.
defaults:
  - override hydra/launcher: slots
  - override hydra/sweeper: grid
  - override hydra/job_logging: none
  - _self_

compare:
  margin: 0.01 # nats per token
  min_seeds: 20 # of a winner, or of both arms for `same`; capped at max_seeds
  max_seeds: 100
  max_time: null
  pairs: baseline # all
  metric: val_loss # or a logged metric
  mode: null # min or max: required unless the metric is a built-in loss
  within: null # a swept key, such as size: each of its values gets its own verdicts
  equal: null # tokens, flops or seconds: what every arm gets as much of as the baseline
  half_width: null # continue until each interval is at most this far from its centre
  baseline_ref: null # a git revision: the baseline runs your code and configs as they were there
  snapshot: null # an earlier comparison's source directory, in place of the working tree
  require: null # better or not_worse: exit status 3 unless every arm meets it
  reuse: true # copy identical runs of earlier comparisons instead of training them

hydra:
  output_subdir: null
  run:
    dir: . # another name for `out`
  sweep:
    dir: ${absolute:${oc.select:out,null},outputs/${now:%Y%m%d-%H%M%S-%f}-sweep} # so is this
  hydra_logging:
    root:
      level: WARNING
    loggers:
      hydra_plugins:
        level: INFO
  job:
    name: gptlab
  help:
    app_name: gptlab
    template: |
      `train` trains one model, or with -m exactly the jobs listed. `compare` takes the same
      overrides, tunes each arm, and adds seeds until every comparison is settled.

      examples:
        python -m gptlab.compare model.norm=rmsnorm,layernorm model.activation=relu2,gelu
        python -m gptlab.compare optim=adamw,muon 'optim.weight_decay=interval(0,0.2)'
        python -m gptlab.train model=gpt data=shakespeare trainer.devices=2
        python -m gptlab.train recipe=microgpt
        python -m gptlab.train data=text data.path=my.txt model.n_layer=2
        python -m gptlab.train -m model.norm=rmsnorm,layernorm seed=1,2,3,4,5 logger=wandb
        python -m gptlab.train experiment=norm_activation

      groups:
      $APP_CONFIG_GROUPS
      `--cfg job` prints every setting, and docs/config.md explains them.
      `--hydra-help` lists Hydra's own flags.

# Tunes each arm, and adds seeds until every comparison is settled.
_target_: hydra_plugins.gptlab_sweeper.CompareSweeper
params: null # overrides to compare or to tune, as on the command line

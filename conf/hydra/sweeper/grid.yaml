# Runs every combination of the listed values, and ends in a verdict.
_target_: hydra_plugins.gptlab_sweeper.GridSweeper
params: null # overrides to sweep, as for Hydra's basic sweeper

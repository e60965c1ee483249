# The moving average of the weights is what is scored and saved.
ema:
  _target_: lightning.pytorch.callbacks.EMAWeightAveraging
  decay: 0.99

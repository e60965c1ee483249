# For each layer: its gradient, its output, its update against its weights, and its dead units.
diagnostics:
  _target_: gptlab.training.callbacks.diagnostics.Diagnostics

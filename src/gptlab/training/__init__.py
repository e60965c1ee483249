"""The training step (step.py), its loss and optimizers, and the Lightning classes that call it."""

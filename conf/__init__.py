"""Hydra configs, shipped in the wheel as gptlab.conf."""

"""Launchers, which run a sweep's jobs locally, on a cluster or through a Hydra plugin."""

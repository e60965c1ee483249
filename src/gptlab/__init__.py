"""Ablations on small language models."""

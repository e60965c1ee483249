"""Scoring and generation, for any model."""

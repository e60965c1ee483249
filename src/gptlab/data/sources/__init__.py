"""Readers that convert a user's files to normalised text."""

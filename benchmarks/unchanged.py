"""Subclasses that change nothing, for timing the slots."""

from gptlab import models


class Attention(models.Attention):
    pass


class MLP(models.MLP):
    pass


class Block(models.Block):
    pass


class GPT(models.GPT):
    pass

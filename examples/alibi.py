"""ALiBi (Press and others, 2021): each head's scores fall with distance, at a rate of its own.

python -m gptlab.compare model.position=none model.attention=builtin,examples.alibi.ALiBi
"""

import torch

from gptlab.models import Attention


class ALiBi(Attention):
    def scores(self, scores, distance):
        head = torch.arange(1, self.heads + 1, device=scores.device)
        slopes = 2 ** (-8 * head / self.heads)
        return scores - slopes[:, None, None] * distance

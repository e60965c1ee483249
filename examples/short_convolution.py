"""A short causal convolution before attention, as in Canon layers (Allen-Zhu, 2025).

python -m gptlab.compare model.attention=builtin,examples.short_convolution.ShortConvolution
"""

import torch.nn.functional as F
from torch import nn

from gptlab.models import Attention


class ShortConvolution(Attention):
    def __init__(self, config, layer, span=4):
        super().__init__(config, layer)
        width, self.span = config.n_embd, span
        self.conv = nn.Conv1d(width, width, span, groups=width, bias=False)

    def forward(self, x, context):
        earlier = F.pad(x.mT, (self.span - 1, 0))  # on the left: no looking ahead
        return super().forward(x + self.conv(earlier).mT, context)

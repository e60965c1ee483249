"""Value residual (Zhou and others, 2024): each layer mixes in the first layer's values.

python -m gptlab.compare model.attention=builtin,examples.value_residual.ValueResidual
"""

import torch
from torch import nn

from gptlab.models import Attention


class ValueResidual(Attention):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.share = nn.Parameter(torch.tensor(0.5)) if layer > 0 else None

    def values(self, v, context):
        first = context.shared.setdefault("first values", v)
        return v if self.share is None else (1 - self.share) * v + self.share * first

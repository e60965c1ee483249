"""An activation in syntax that `ast.unparse` prints differently from one Python to the next."""

import torch
from torch import nn

OPTIONS = {"gain": 2.0}


class Scaled(nn.Module):
    def forward(self, x):
        for (_, gain) in OPTIONS.items():
            x = x * (lambda: gain)()
        return torch.relu(x)

    def extra_repr(self):
        return f"gain={OPTIONS['gain']}" + f"\n{'-'.join(OPTIONS)!r:>{8}}"

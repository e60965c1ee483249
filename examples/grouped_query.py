"""Grouped-query attention (Ainslie and others, 2023): several heads share keys and values.

python -m gptlab.compare model.attention=builtin,examples.grouped_query.GroupedQuery
"""

from torch import nn

from gptlab.models import Attention


class GroupedQuery(Attention):
    def __init__(self, config, layer, groups=1):
        super().__init__(config, layer)
        self.sizes = [config.n_head, groups, groups]
        self.width = config.n_embd // config.n_head
        self.qkv = nn.Linear(config.n_embd, sum(self.sizes) * self.width, bias=config.bias)

    def project(self, x):
        q, k, v = self.qkv(x).unflatten(2, (-1, self.width)).transpose(1, 2).split(self.sizes, 1)
        sharing = self.heads // k.size(1)
        return q, k.repeat_interleave(sharing, 1), v.repeat_interleave(sharing, 1)

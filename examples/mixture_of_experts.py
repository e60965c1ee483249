"""A mixture of experts, as in the Switch Transformer (Fedus and others, 2021).

python -m gptlab.compare model.mlp=builtin,examples.mixture_of_experts.MixtureOfExperts
"""

import torch
import torch.nn.functional as F
from torch import nn

from gptlab.models import MLP, add_loss, log_figure


class MixtureOfExperts(nn.Module):
    def __init__(self, config, layer, experts=4, balance=0.01):
        super().__init__()
        self.experts = nn.ModuleList(MLP(config, layer) for _ in range(experts))
        self.router, self.balance = nn.Linear(config.n_embd, experts, bias=False), balance
        self.optimizer_groups = {"router.weight": "other"}

    def forward(self, x, context):
        odds = self.router(x).softmax(-1)
        gate, chosen = odds.max(-1)  # each token goes to one expert
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            y[chosen == number] = expert(x[chosen == number], context).to(x.dtype)
        load = F.one_hot(chosen, len(self.experts)).to(odds.dtype).mean((0, 1))
        add_loss("balance", self.balance * len(self.experts) * load @ odds.mean((0, 1)))
        log_figure("busiest_expert", load.max())
        return gate[..., None] * y

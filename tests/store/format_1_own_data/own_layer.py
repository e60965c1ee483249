from torch import nn


class Twice(nn.Module):
    def forward(self, x):
        return 2 * x.relu()

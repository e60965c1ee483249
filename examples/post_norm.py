"""Post-norm, as in the first transformer (Vaswani and others, 2017): normalise after adding.

python -m gptlab.compare model.block=builtin,examples.post_norm.PostNorm
"""

from gptlab.models import Block


class PostNorm(Block):
    def forward(self, x, context):
        x = self.attention_norm(x + self.dropout(self.attention(x, context)))
        return self.mlp_norm(x + self.dropout(self.mlp(x, context)))

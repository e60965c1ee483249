"""A parallel block, as in GPT-J (Wang and Komatsuzaki, 2021): both halves read the same stream.

python -m gptlab.compare model.block=builtin,examples.parallel_block.ParallelBlock
"""

from gptlab.models import Block


class ParallelBlock(Block):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        del self.mlp_norm

    def forward(self, x, context):
        read = self.attention_norm(x)
        return x + self.dropout(self.attention(read, context) + self.mlp(read, context))

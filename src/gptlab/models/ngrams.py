"""Hashed n-gram embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlab.config.schema import GPTConfig

PRIME = 2**31 - 1
MIXER = 1_327_217_885  # PRIME over the golden ratio, which spreads neighbours far apart


class NGramEmbedding(nn.Module):
    """A table for pairs of tokens, the next for triples, and so on; their rows are summed.

    Spelling is mostly lookup, which a table learns in far fewer steps than attention does. A
    table with too few rows for every n-gram is addressed by a hash.
    """

    def __init__(self, config: GPTConfig, vocab_size: int) -> None:
        super().__init__()
        # The digit 0 stands for "before the start". Tokens that init_from adds share the last one.
        self.base = (config.ngram_vocab or vocab_size) + 1
        self.dropout = config.ngram_dropout
        self.sizes = [min(self.base**n, rows) for n, rows in enumerate(config.ngram_rows, 2)]
        self.tables = nn.ModuleList(nn.Embedding(size, config.n_embd) for size in self.sizes)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Return the summed rows, (B, T, C), for the last T tokens, at `positions`."""
        length = positions.size(-1)
        digits = F.pad((tokens + 1).clamp(max=self.base - 1), (len(self.tables), 0))
        code, embeddings = digits[:, -length:], []
        for offset, table in enumerate(self.tables, 1):
            earlier = digits[:, -length - offset : -offset] * (positions >= offset)
            code = (code * self.base + earlier) % PRIME  # the n-gram, read as a number
            size = self.sizes[offset - 1]
            rows = table(code if size == self.base ** (offset + 1) else code * MIXER % PRIME % size)
            # Whole rows are dropped, to imitate an n-gram that is absent from the training text.
            if self.training and self.dropout:
                rows = rows * F.dropout(torch.ones_like(rows[..., :1]), self.dropout)
            embeddings.append(rows)
        return sum(embeddings[1:], embeddings[0])

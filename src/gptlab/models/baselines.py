"""Baselines from a bigram table to attention. Each maps tokens (B, T) to logits (B, T, V)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlab.config.schema import AttentionConfig, BagOfWordsConfig, MLPConfig
from gptlab.models.attention import Context, Heads
from gptlab.models.kv_cache import Cache


class Bigram(nn.Module):
    """A row of logits for each token: the next token depends on this one alone."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.table = nn.Embedding(vocab_size, vocab_size)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.table(tokens)

    def initial_std(self, layer: str) -> float:
        return 0.02  # nearly uniform predictions


class BagOfWords(nn.Module):
    """A token plus the unweighted mean of all tokens up to it: attention with equal weights."""

    def __init__(self, config: BagOfWordsConfig, vocab_size: int, block_size: int) -> None:
        super().__init__()
        self.token = nn.Embedding(vocab_size, config.n_embd)
        self.position = nn.Embedding(block_size, config.n_embd)
        self.value = nn.Linear(config.n_embd, config.n_embd, bias=False)
        self.head = nn.Linear(config.n_embd, vocab_size)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.size(1), device=tokens.device)
        x = self.token(tokens) + self.position(positions)
        average = self.value(x).cumsum(1) / (positions[:, None] + 1)
        return self.head(x + average)

    def initial_std(self, layer: str) -> float | None:
        return 0.02 if layer == "head" else None


class AttentionOnly(nn.Module):
    """One layer of attention, with one head or several, and no residual or MLP."""

    takes_cache = True

    def __init__(self, config: AttentionConfig, vocab_size: int, block_size: int) -> None:
        super().__init__()
        self.token = nn.Embedding(vocab_size, config.n_embd)
        self.position = nn.Embedding(block_size, config.n_embd)
        self.attention = Heads(config.n_embd, config.n_head)
        self.head = nn.Linear(config.n_embd, vocab_size)

    def forward(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        start = cache.length if cache is not None else 0
        x = self.token(tokens[:, start:]) + self.position.weight[start : tokens.size(1)]
        return self.head(self.attention(x, Context(cache=cache)))


class WindowMLP(nn.Module):
    """The last few tokens' embeddings, concatenated, through one hidden layer."""

    def __init__(self, config: MLPConfig, vocab_size: int) -> None:
        super().__init__()
        self.window = config.window
        self.token = nn.Embedding(vocab_size + 1, config.n_embd)  # row 0 is "before the start"
        self.hidden = nn.Linear(config.window * config.n_embd, config.n_hidden)
        self.dropout = nn.Dropout(config.dropout)
        self.head = nn.Linear(config.n_hidden, vocab_size)

    def forward(self, tokens: Tensor) -> Tensor:
        recent = F.pad(tokens + 1, (self.window - 1, 0)).unfold(1, self.window, 1)  # (B, T, window)
        x = self.token(recent).flatten(2)
        return self.head(self.dropout(F.gelu(self.hidden(x))))

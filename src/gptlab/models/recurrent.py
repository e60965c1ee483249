"""LSTM and GRU: a state carried from token to token in place of attention."""

from torch import Tensor, nn

from gptlab.config.schema import RecurrentConfig
from gptlab.models.kv_cache import Cache


class Recurrent(nn.Module):
    takes_cache = True

    def __init__(self, config: RecurrentConfig, vocab_size: int) -> None:
        super().__init__()
        layer_class = nn.LSTM if config.name == "lstm" else nn.GRU
        width = config.n_embd
        self.token = nn.Embedding(vocab_size, width)
        # One module per layer: cuDNN's dropout between stacked layers has a random state of its
        # own, which a resumed run could not restore.
        layers = (layer_class(width, width, batch_first=True) for _ in range(config.n_layer))
        self.layers = nn.ModuleList(layers)
        self.dropout = nn.Dropout(config.dropout)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        start, states = (cache.length, cache.states) if cache is not None else (0, {})
        x = self.token(tokens[:, start:])
        for layer in self.layers:
            x, states[layer] = layer(self.dropout(x), states.get(layer))
        return self.head(self.dropout(x))

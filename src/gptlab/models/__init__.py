"""Plain modules: tokens in, logits out. Custom parts build on the names exported here."""

from gptlab.models.attention import Attention, Context, rotate
from gptlab.models.gpt import GPT, MLP, Block
from gptlab.models.metrics import add_loss, log_figure

__all__ = ["GPT", "MLP", "Attention", "Block", "Context", "add_loss", "log_figure", "rotate"]

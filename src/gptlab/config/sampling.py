"""The settings of generation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gptlab.errors import GptlabError


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Temperature 0 selects the most probable token."""

    max_tokens: int = 500
    num_samples: int = 1
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0
    heal: bool = True
    """Whether to resample the prompt's last subword tokens, constrained to the same text."""
    stop: str | Sequence[str] = ()
    """A sample ends before the first of these texts that follows its prompt."""

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop)

    def __post_init__(self) -> None:
        rules = {
            "--max-tokens must be 0 or more": self.max_tokens >= 0,
            "--num-samples must be 1 or more": self.num_samples >= 1,
            "--temperature must be 0 or more": 0 <= self.temperature < math.inf,
            "--top-k must be 1 or more": self.top_k is None or self.top_k >= 1,
            "--top-p must be above 0 and at most 1": 0 < self.top_p <= 1,
            "--stop must not be empty": all(self.stops),
        }
        for rule, is_valid in rules.items():
            if not is_valid:
                raise GptlabError(f"{rule}.")

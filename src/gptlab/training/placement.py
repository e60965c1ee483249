"""A process's rank, GPU and rendezvous address. Does not import torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    ranks: int = 1
    gpu: int = 0
    """An index into the GPUs that CUDA_VISIBLE_DEVICES shows."""
    meeting: str = ""
    """The rendezvous URL: torch.distributed's `init_method`."""

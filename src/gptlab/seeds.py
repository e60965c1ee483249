"""Separate random streams from one seed."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def derive_seed(seed: int, *stream: str | int) -> int:
    """Return a 63-bit seed for the named stream, such as `("dropout", step, rank)`."""
    digest = hashlib.blake2b(repr((seed, *stream)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def seed_generators(seed: int, device: str = "cpu", includes_python: bool = True) -> None:
    """Seed torch's default generator on `device` and, for custom code, Python's and NumPy's."""
    import torch  # planning a job derives seeds without torch

    (torch.default_generator if device == "cpu" else getattr(torch, device)).manual_seed(seed)
    if includes_python:
        random.seed(seed)
        np.random.seed(seed % 2**32)


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed the CPU's generators, and restore their states afterwards."""
    import torch

    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        seed_generators(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)

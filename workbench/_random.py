"""The global random generators of Python, NumPy and torch on the CPU."""

import contextlib
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch


@contextlib.contextmanager
def borrowed_generators() -> Iterator[Callable[[int], None]]:
    """Gives a function that seeds the global generators, and puts them back as they were."""

    def reseed(seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would reach the GPUs too

    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield reseed
    finally:
        random.setstate(python)
        np.random.set_state(numpy)

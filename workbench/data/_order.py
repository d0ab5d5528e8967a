"""Which samples make up a step's batch."""

import functools

import numpy as np


def shuffled(count: int, step: int, batch_size: int, seed: int) -> np.ndarray:
    """Indices below `count`. Shuffled epochs are laid end to end, so every batch is full."""
    epochs, places = np.divmod(np.arange(step * batch_size, (step + 1) * batch_size), count)
    parts = [_order(count, seed, e)[places[epochs == e]] for e in np.unique(epochs).tolist()]
    return np.concatenate(parts)


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)

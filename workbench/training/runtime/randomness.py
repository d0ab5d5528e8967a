"""The global generators of torch, NumPy and Python, which a model or a task may draw from."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from workbench.training.runtime.hardware import Hardware


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def seed_rank(seed: int, rank: int, step: int) -> None:
    """So that the ranks do not all drop out the same units."""
    seed_all(int(np.random.SeedSequence([seed, rank, step]).generate_state(1)[0]))


def state(hardware: Hardware) -> dict[str, Any]:
    """As tensors and plain values."""
    numpy: Any = np.random.get_state()
    version, words, normal = random.getstate()
    return {
        **hardware.random_state(),
        "numpy_random": [numpy[0], torch.from_numpy(numpy[1].astype(np.int64)), *numpy[2:]],
        "python_random": [version, torch.from_numpy(np.array(words, np.int64)), normal],
    }


def load(hardware: Hardware, saved: Mapping[str, Any]) -> None:
    hardware.load_random_state(saved)
    if "numpy_random" in saved:
        kind, words, *rest = saved["numpy_random"]
        np.random.set_state((kind, words.numpy(), *rest))
        version, words, normal = saved["python_random"]
        random.setstate((version, tuple(words.tolist()), normal))


@contextlib.contextmanager
def borrowed(hardware: Hardware) -> Iterator[None]:
    saved = state(hardware)
    try:
        yield
    finally:
        load(hardware, saved)

"""Times a CPU product beside stock torch's, and remembers the result beside the library."""

import contextlib
import hashlib
import json
import math
from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock

from workbench._files import write_atomically
from workbench._timing import interleave

_FORMAT = 1
_ROUNDS, _SECONDS = 7, 0.2  # of a heat
_MOST_HEATS, _CLEAR = 3, 1.25
_OVERHEAD = 1e-4  # seconds that our autograd function adds to a call, and the timing leaves out

Work = Callable[[], object]


class Timings:
    def __init__(self, library: Path) -> None:
        self._folder = library.with_suffix(".timings")
        self._gains: dict[str, float] = {}

    def gain(self, key: str, make_works: Callable[[], tuple[Work, Work]]) -> float:
        """Stock torch's time over ours. The first process to measure it decides for all."""
        key = f"{key}, {torch.get_num_threads()} threads, torch {torch.__version__}"
        if key not in self._gains:
            file = self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
            self._gains[key] = _read(file) or _keep(file, key, measure(*make_works()))
        return self._gains[key]


def measure(stock: Work, ours: Work) -> float:
    """By the best times, which another program's load disturbs least. A close race goes on."""
    dense = sparse = math.inf
    for _ in range(_MOST_HEATS):
        times = interleave([stock, ours], _ROUNDS, _SECONDS)
        dense, sparse = min(dense, *times[0]), min(sparse, *times[1])
        if not 1 / _CLEAR < (gain := dense / (sparse + _OVERHEAD)) < _CLEAR:
            break
    return round(gain, 3) or 0.001


def _read(file: Path) -> float | None:
    """What is missing or damaged is only timed again."""
    try:
        stored = json.loads(file.read_bytes())
        return float(stored["gain"]) if stored["format"] == _FORMAT else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _keep(file: Path, key: str, gain: float) -> float:
    with contextlib.suppress(OSError):  # in a cache that is read-only, each process times anew
        file.parent.mkdir(exist_ok=True)
        with FileLock(file.parent / "lock"):
            if (earlier := _read(file)) is not None:
                return earlier
            write_atomically(
                file, json.dumps({"format": _FORMAT, "key": key, "gain": gain}).encode()
            )
    return gain

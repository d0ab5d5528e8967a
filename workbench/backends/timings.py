"""Times a CPU product beside stock torch's, and remembers the result beside the library."""

import contextlib
import hashlib
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock

from workbench._timing import interleave
from workbench.native.cache import read_record, write_record

_FORMAT = 2
_ROUNDS, _SECONDS = 7, 0.2  # of a heat
_MOST_HEATS, _CLEAR = 3, 1.25
_OVERHEAD = 1e-4  # seconds that our autograd function adds to a call, and the timing leaves out
# A heat is quiet if this thread had its core for this share of it, and if each side's median time
# is within this factor of its best.
_LEAST_SHARE, _MOST_SPREAD = 0.85, 1.3
_NOISY_SECONDS = 30  # for which a process trusts a noisy race, so that a model's layers share it

Work = Callable[[], object]


class Race(NamedTuple):
    gain: float  # stock torch's time over ours
    noisy: bool = False


class Timings:
    def __init__(self, library: Path) -> None:
        self._folder = library.with_suffix(".timings")
        self._races: dict[str, tuple[Race, float]] = {}  # with the time until which each holds

    def race(self, key: str, make_works: Callable[[], tuple[Work, Work]]) -> Race:
        """The first quiet race decides for every process. Until then each one times again."""
        key = f"{key}, {torch.get_num_threads()} threads, torch {torch.__version__}"
        if key not in self._races or time.monotonic() > self._races[key][1]:
            file = self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
            if (race := _read(file)) is None or race.noisy:
                race = _keep(file, key, measure(*make_works()))
            self._races[key] = race, time.monotonic() + _NOISY_SECONDS if race.noisy else math.inf
        return self._races[key][0]


def measure(stock: Work, ours: Work) -> Race:
    """By the best times, which another program's load disturbs least. A race goes on while it is
    close, or has had no quiet heat."""
    dense = sparse = math.inf
    noisy = True
    for _ in range(_MOST_HEATS):
        began, used = time.perf_counter(), time.thread_time()
        times = interleave([stock, ours], _ROUNDS, _SECONDS)
        share = (time.thread_time() - used) / (time.perf_counter() - began)
        spread = max(statistics.median(own) / min(own) for own in times)
        noisy &= share < _LEAST_SHARE or spread > _MOST_SPREAD
        dense, sparse = min(dense, *times[0]), min(sparse, *times[1])
        gain = dense / (sparse + _OVERHEAD)
        if not (noisy or 1 / _CLEAR < gain < _CLEAR):
            break
    return Race(round(gain, 3) or 0.001, noisy)


def _read(file: Path) -> Race | None:
    return read_record(file, _FORMAT, lambda own: Race(float(own["gain"]), bool(own["noisy"])))


def _keep(file: Path, key: str, race: Race) -> Race:
    """Only a quiet race replaces a noisy one, so that runs on a busy machine agree."""
    with contextlib.suppress(OSError):  # in a cache that is read-only, each process times anew
        file.parent.mkdir(exist_ok=True)
        with FileLock(file.parent / "lock"):
            if (earlier := _read(file)) is not None and (race.noisy or not earlier.noisy):
                return earlier
            write_record(file, _FORMAT, key=key, gain=race.gain, noisy=race.noisy)
    return race

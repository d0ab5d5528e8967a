"""Times rival pieces of work turn by turn, so that a noisy machine slows them alike."""

import math
import time
from collections.abc import Callable, Sequence


def interleave(
    works: Sequence[Callable[[], object]], rounds: int, seconds: float = math.inf
) -> list[list[float]]:
    """Each work's times in seconds, after a warm-up. Stops early once `seconds` have passed."""
    for work in (*works, *works):
        work()
    times: list[list[float]] = [[] for _ in works]
    deadline = time.perf_counter() + seconds
    for done in range(rounds):
        if done >= 3 and time.perf_counter() > deadline:
            break
        for work, own in zip(works, times, strict=True):
            began = time.perf_counter()
            work()
            own.append(time.perf_counter() - began)
    return times

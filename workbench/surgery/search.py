"""Searches for an order of columns in which N:M keeps more magnitude, after Pool & Yu 2021.

A stripe is M neighbouring columns. Each round finds the gain of every swap between two stripes, and
makes the best that share no stripe. Take a column out of its stripe, and let t be the Nth largest
of what is left in a row: the row then keeps a fixed sum, plus max(t, w) for a newcomer w.
"""

import numpy as np
import torch
from torch import Tensor

_WINDOW = 256  # columns that meet in a round, drawn afresh each time: the cost is linear in this
_WORK = 5e9  # comparisons for a matrix, as far as the bounds on its rounds allow
_FEWEST_ROUNDS, _MOST_ROUNDS = 16, 100
_PIECE = 2**18  # entries compared at a time, to stay in the cache
_NEGLIGIBLE = 1e-6  # as a share of what a stripe keeps


def search(magnitudes: Tensor, n: int, m: int, lead: int, rng: np.random.Generator) -> np.ndarray:
    """magnitudes: (rows, columns), whose first column has `lead` others before it in its stripe."""
    rows, count = magnitudes.shape
    columns = torch.nn.functional.pad(magnitudes, (lead, -(lead + count) % m)).T.contiguous()
    stripes = np.arange(len(columns)).reshape(-1, m)
    movable = (stripes.ravel() >= lead) & (stripes.ravel() < lead + count)
    if len(stripes) < 2 or n == m:
        return np.arange(count)
    windows = -(-len(stripes) // max(2, _WINDOW // m))
    rounds = np.clip(_WORK * windows // (rows * len(columns) ** 2), _FEWEST_ROUNDS, _MOST_ROUNDS)
    best, most = stripes.copy(), -1.0
    for left in reversed(range(int(rounds))):
        swaps = 0
        for own in np.array_split(rng.permutation(len(stripes)), windows):
            window = stripes[own]
            swaps += _improve(window, columns, movable, n)
            stripes[own] = window
        if swaps and left:
            continue
        if (kept := float(columns[stripes].topk(n, 1).values.sum(dtype=torch.float64))) > most:
            best, most = stripes.copy(), kept
        # No single swap helps: shake a few columns of the best order, and climb again.
        stripes = best.copy()
        shaken = rng.permutation(np.flatnonzero(movable))[: m + 2]
        stripes.flat[shaken] = stripes.flat[np.roll(shaken, 1)]
    order = best.ravel()
    return order[movable] - lead


def _improve(stripes: np.ndarray, columns: Tensor, movable: np.ndarray, n: int) -> int:
    """Swaps in place, and returns how many times. stripes: (stripes, m), of columns' numbers."""
    count, m = stripes.shape
    gains, free = _gains(columns[stripes], n), movable[stripes.ravel()]
    gains = np.where(free & free[:, None], gains, 0)
    by_pair = gains.reshape(count, m, count, m).swapaxes(1, 2).reshape(count, count, -1)
    best, busy = np.triu(by_pair.max(-1), 1), set[int]()
    for pair in np.argsort(-best, axis=None, kind="stable")[: np.count_nonzero(best > 0)].tolist():
        a, b = divmod(pair, count)
        if busy.isdisjoint((a, b)):
            i, j = divmod(int(by_pair[a, b].argmax()), m)
            stripes[a, i], stripes[b, j] = stripes[b, j], stripes[a, i]
            busy |= {a, b}
    return len(busy) // 2


def _gains(stripes: Tensor, n: int) -> np.ndarray:
    """Of swapping each two columns of different stripes. stripes: (stripes, m, rows)."""
    top = stripes.topk(n + 1, 1).values
    nth, following = top[:, n - 1 : n], top[:, n:]
    thresholds = torch.where(stripes >= nth, following, nth).flatten(0, 1)
    columns = stripes.flatten(0, 1)
    pieces = thresholds.split(max(1, _PIECE // columns.numel()))
    kept = torch.cat([torch.maximum(piece[:, None], columns).sum(-1) for piece in pieces])
    gains = kept - kept.diagonal()[:, None]
    return (gains + gains.T - _NEGLIGIBLE * kept.diagonal().max()).cpu().numpy()

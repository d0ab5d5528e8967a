"""Selection by rank. NaN ranks highest, and the lowest index wins a tie."""

import bisect
import functools
import math

import numpy as np
import torch
from torch import Tensor

_PIECES = 16


def top(scores: Tensor, count: int) -> Tensor:
    """The mask of the highest scores along the last axis. The lowest index wins a tie.

    Args:
        scores: Of any shape. NaN ranks highest.
        count: How many of each row to keep.

    Example:
        >>> wb.methods.top(torch.tensor([1, 3, 1]), 2)
        tensor([ True,  True, False])
    """
    if own := getattr(scores, "_top", None):  # a compressed layer's, which are never whole
        return own(count)
    size = scores.shape[-1]
    if not 0 < count < size or not scores.numel():
        return torch.full_like(scores, count > 0, dtype=torch.bool)
    cutoff = _ranked(scores, size - count)
    if scores.is_cpu and not cutoff.isnan().any():
        keep = (scores < cutoff).logical_not_()
        if torch.count_nonzero(keep) == count * cutoff.numel():
            return keep
        del keep
    above = (scores <= cutoff).logical_not_().logical_and_(~cutoff.isnan())
    ties = scores.isnan().logical_and_(cutoff.isnan()).logical_or_(scores == cutoff)
    # Counting takes eight bytes an entry, so it goes a piece at a time.
    room = count - sum(piece.sum(-1, keepdim=True) for piece in above.chunk(_PIECES, -1))
    for piece in ties.chunk(_PIECES, -1):
        places = piece.cumsum(-1)
        piece.logical_and_(places <= room)
        room = room - places[..., -1:]
    return ties.logical_or_(above)


def _ranked(scores: Tensor, place: int) -> Tensor:
    """The score that an ascending sort would put at `place`, as (..., 1)."""
    if not scores.is_cpu:
        return scores.kthvalue(place + 1, keepdim=True).values
    # NumPy's selection is vectorised, and keeps no indices.
    dtype = torch.promote_types(scores.dtype, torch.float32) if scores.is_floating_point() else None
    values = scores.to(dtype, copy=True, memory_format=torch.contiguous_format).numpy()
    values.partition(place)
    return torch.from_numpy(np.array(values[..., place, None])).to(scores.dtype)


def kept_count(size: int, sparsity: float) -> int:
    """How many weights stay, rounded as everywhere in the library.

    Args:
        size: How many there are.
        sparsity: The share to remove.

    Example:
        >>> wb.methods.kept_count(64, 0.9)
        6
    """
    return size - round(sparsity * size)


def take(scores: Tensor, sizes: int | Tensor, sparsity: float) -> Tensor:
    """The best units, as many as bring the share of weights removed nearest to `sparsity`.

    scores: (units,). sizes: the number of weights in every unit, or in each.
    """
    if isinstance(sizes, int) or not len(scores):
        return top(scores, kept_count(len(scores), sparsity))
    budget = kept_count(int(sizes.sum()), sparsity)

    @functools.cache
    def weights_in(count: int) -> int:
        return int(sizes[top(scores, count)].sum())

    # A search, since a sort would take more memory than the weight does.
    fewest, most = budget // int(sizes.max()), min(len(scores), budget // int(sizes.min()) + 1)
    over = bisect.bisect_left(range(most), budget, fewest, key=weights_in)
    nearer = over > 0 and budget - weights_in(over - 1) < weights_in(over) - budget
    return top(scores, over - nearer)


def summable(scores: Tensor) -> torch.dtype:
    """The dtype in which to add these scores up."""
    narrow = scores.dtype == torch.float32 or scores.element_size() <= 2
    return torch.float32 if narrow else torch.float64


def finite(scores: Tensor, terms: int = 1) -> Tensor:
    """A copy in which NaN is zero, and no sum of so many terms is infinite."""
    own = scores.to(summable(scores)).nan_to_num(0)
    # A power of two, so that equal means stay equal in blocks of any size.
    most = 2.0 ** (math.frexp(torch.finfo(own.dtype).max)[1] - 1 - terms.bit_length())
    return own if terms == 1 else own.clamp_(-most, most)

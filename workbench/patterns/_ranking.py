"""Selection by rank. NaN ranks highest, and the lowest index wins a tie."""

import numpy as np
import torch
from torch import Tensor


def top(scores: Tensor, count: int) -> Tensor:
    """The mask of the `count` highest scores along the last axis. Nothing is sorted."""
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
    places = ties.to(torch.int32 if size < 2**31 else torch.int64).cumsum_(-1)
    room = (count - torch.count_nonzero(above, -1).unsqueeze(-1)).to(places.dtype)
    return ties.logical_and_(places <= room).logical_or_(above)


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
    return size - round(sparsity * size)


def take(scores: Tensor, sizes: int | Tensor, sparsity: float) -> Tensor:
    """The best units, as many as bring the share of weights removed nearest to `sparsity`.

    scores: (units,). sizes: the number of weights in every unit, or in each.
    """
    if isinstance(sizes, int):
        return top(scores, kept_count(len(scores), sparsity))
    order = scores.argsort(descending=True, stable=True)
    ordered = sizes[order]
    middles = ordered.cumsum(0).mul_(2).sub_(ordered)
    fits = middles <= 2 * kept_count(int(sizes.sum()), sparsity)
    return torch.empty_like(fits).scatter_(0, order, fits)


def summable(scores: Tensor) -> torch.dtype:
    """The dtype in which to add these scores up."""
    floating = scores.is_floating_point()
    return torch.promote_types(scores.dtype, torch.float32) if floating else torch.float64

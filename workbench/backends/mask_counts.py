"""What the mask statistics count in one weight, and how to count it in plain torch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

EVER, FIRST = 1, 2  # the bits of a history: some mask kept the entry, and the first one did


class Totals(NamedTuple):
    """In the order of wb_census in kernels/cpu/api.h."""

    non_zeros: float
    kept: float
    flips: float
    ever: float
    first: float
    shared: float  # kept by the first mask and by this one
    magnitude_inside: float
    magnitude: float
    energy_inside: float
    energy: float


class MaskCounts(NamedTuple):
    totals: Totals
    groups: Tensor  # (2 ** width,): how often each run of mask bits occurs, the first bit highest
    live_outputs: Tensor  # whether each has a non-zero weight
    live_inputs: Tensor


def count_masks(weight: Tensor, dense: Tensor, masks: Sequence[Tensor], width: int) -> MaskCounts:
    mask, previous, history = masks
    present, first = weight.bool(), (history & FIRST).bool()
    counted = present, mask, mask ^ previous, history.bool(), first, first & mask
    magnitude = dense.float().abs()
    inside = torch.where(mask, magnitude, 0)
    sums = [inside.sum(), magnitude.sum(), inside.square_().sum(), magnitude.square_().sum()]
    counts = [torch.count_nonzero(tensor.view(torch.uint8)) for tensor in counted]
    totals = Totals(*torch.stack(counts).tolist(), *torch.stack(sums).tolist())
    return MaskCounts(totals, count_groups(mask, width), _live(present, -1), _live(present, -2))


def count_groups(mask: Tensor, width: int) -> Tensor:
    runs = mask[..., : mask.shape[-1] // width * width].unflatten(-1, (-1, width)).view(torch.uint8)
    codes = runs[..., 0].to(torch.uint8 if width <= 8 else torch.int32, copy=True)
    for place in range(1, width):
        codes = torch.add(runs[..., place], codes, alpha=2)
    return codes.flatten().bincount(minlength=2**width).cpu()


def _live(present: Tensor, along: int) -> Tensor:
    axes = (*range(1, present.ndim - 2), along)  # a kernel's positions too
    return present.view(torch.uint8).amax(axes).flatten().bool()

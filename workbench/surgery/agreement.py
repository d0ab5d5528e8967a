"""Compares what two models return. A hidden state whose size has changed is left out."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from workbench._errors import InputError


def difference(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    return max((gap for gap, _ in _gaps(results, expected)), default=0.0)


def require(results: Sequence[Tensor], expected: Sequence[Tensor], ours: str, theirs: str) -> None:
    for gap, allowed in _gaps(results, expected):
        if gap > allowed:
            raise InputError(
                f"the {ours} model's output differs from the {theirs} one's by {gap:.2g}, so the "
                "model is left as it was. Does it draw random numbers in evaluation, or read a "
                "tensor outside torch, as through NumPy?"
            )


def _gaps(results: Sequence[Tensor], expected: Sequence[Tensor]) -> Iterator[tuple[float, float]]:
    """For each output, the largest difference, and the most that rounding could explain."""
    for ours, theirs in zip(results, expected, strict=True):
        if ours.shape == theirs.shape and ours.is_floating_point() and ours.numel():
            gaps = torch.where(theirs.isfinite(), ours - theirs, 0).abs().nan_to_num(torch.inf)
            scale = max(1.0, float(theirs.nan_to_num(0, 0, 0).abs().max()))
            yield float(gaps.max()), torch.finfo(ours.dtype).eps ** 0.5 * scale

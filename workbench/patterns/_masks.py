"""Making and checking a mask on a bare tensor."""

import torch
from torch import Tensor

from workbench._errors import InputError, require_choice
from workbench.patterns._parse import Pattern, parse_pattern


def make_mask(
    scores: Tensor,
    pattern: str | Pattern = "2:4",
    sparsity: float | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """A bool mask of `scores`' shape, in which the highest scores stay.

    scores: (reduction,), (outputs, reduction), or (outputs, reduction, *kernel) as in a
    convolution. To prune by magnitude, pass `weight.abs()`.
    """
    pattern = parse_pattern(pattern, sparsity)
    if algorithm is not None:
        require_choice("algorithm", algorithm, ["greedy"])
    matrices = _matrices(scores)
    mask = torch.empty_like(scores, dtype=torch.bool)
    _matrices(mask).copy_(
        pattern.choose(matrices.byte() if scores.dtype == torch.bool else matrices)
    )
    return mask


def check_mask(tensor: Tensor, pattern: str | Pattern = "2:4") -> bool:
    """Whether the non-zeros of a mask or a weight obey `pattern`. Shapes are as in `make_mask`."""
    return parse_pattern(pattern).holds(_matrices(tensor) != 0)


def _matrices(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.ndim == 0:
        raise InputError(f"expected a tensor with at least one dimension, not {tensor!r}.")
    tensor = tensor.detach()
    return tensor[None] if tensor.ndim == 1 else tensor.movedim((0, 1), (-2, -1))

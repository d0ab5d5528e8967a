"""Making and checking a mask on a bare tensor."""

import torch
from torch import Tensor

from workbench._errors import InputError, warn
from workbench.patterns import _kernels
from workbench.patterns._nm import NM
from workbench.patterns._parse import Spelling, parse_pattern
from workbench.patterns._protocol import Pattern
from workbench.patterns._stack import as_stack

_WORTH_COMPILING = 2**20  # scores; torch takes a tenth of a second on this many
_EXACT_IN_FP32 = (torch.float32, torch.float16, torch.bfloat16)


def make_mask(
    scores: Tensor,
    pattern: Spelling = "2:4",
    sparsity: float | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """Chooses a mask that obeys a pattern and keeps the highest scores.

    Args:
        scores: Of shape `(reduction,)`, `(outputs, reduction)`, or `(outputs, reduction, *kernel)`
            as in a convolution. To prune by magnitude, pass `weight.abs()`.
        pattern: A name such as "2:4t", an object from `wb.patterns`, or a function.
        sparsity: The share to remove, for a pattern that takes one.
        algorithm: "greedy" (the default) or "best", for a transposable pattern.

    Returns:
        A bool tensor of the scores' shape, true where a weight stays.

    Example:
        >>> wb.make_mask(torch.tensor([3.0, 1.0, 4.0, 2.0]), "2:4")
        tensor([ True, False,  True, False])
    """
    parsed, stack = parse_pattern(pattern, sparsity, algorithm), _stack(scores)
    if stack.is_complex():
        raise InputError("complex scores have no order. Pass their magnitudes.")
    chosen = _choose(stack.byte() if stack.dtype == torch.bool else stack, parsed)
    mask = torch.empty_like(scores, dtype=torch.bool)
    as_stack(mask).copy_(chosen)
    return mask


def check_mask(tensor: Tensor, pattern: Spelling = "2:4", sparsity: float | None = None) -> bool:
    """Says whether the non-zeros of a mask or a weight obey a pattern.

    Args:
        tensor: The mask or the weight, shaped as the scores of `make_mask`.
        pattern: As in `make_mask`.
        sparsity: The share that must be zero, for a pattern that takes one. With None, only the
            structure is checked.

    Example:
        >>> wb.check_mask(torch.tensor([0.5, 0.0, -2.0, 0.0]), "2:4")
        True
    """
    return parse_pattern(pattern, sparsity).holds(_stack(tensor) != 0)


def _choose(scores: Tensor, pattern: Pattern) -> Tensor:
    large = scores.ndim == 2 and scores.numel() >= _WORTH_COMPILING
    plain = scores.is_cpu and scores.dtype in _EXACT_IN_FP32 and type(scores) is Tensor
    if isinstance(pattern, NM) and pattern._is_greedy_2to4 and large and plain:
        if not isinstance(kernels := _kernels.load(), str):
            return kernels.greedy_mask(scores, pattern.transposable, by_sign=True)
        warn(f"choosing this mask in plain torch, which is slower, because {kernels}")
    return pattern.choose(scores)


def _stack(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.ndim == 0:
        raise InputError(f"expected a tensor with at least one dimension, not {tensor!r}.")
    return as_stack(tensor.detach())

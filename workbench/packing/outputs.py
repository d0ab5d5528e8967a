"""Compares what two models compute."""

import contextlib
import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from workbench._calling import called
from workbench._errors import InputError, WorkbenchError
from workbench._internals.torch import tree_leaves


def outputs_of(model: nn.Module, example_inputs: Any) -> list[Tensor]:
    """Every tensor that it returns in evaluation. Modes, inputs and random state are left alone."""
    inputs = copy.deepcopy(example_inputs)
    gpus = sorted({p.device.index for p in model.parameters() if p.is_cuda})
    with contextlib.ExitStack() as stack, torch.no_grad(), torch.random.fork_rng(gpus):
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        try:
            output = called(model, inputs)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise InputError(f"the model cannot take example_inputs: {error}") from error
    return [leaf.cpu() for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def require_checkable(outputs: Sequence[Tensor]) -> None:
    if not any(output.numel() for output in outputs):
        raise InputError(
            "the model returns no values for example_inputs, so nothing can be checked."
        )
    if any(output.isnan().any() for output in outputs):
        raise InputError("the model's output on example_inputs holds NaN, so it cannot be checked.")


def checked_difference(name: str, found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest difference, which must be no more than rounding: the original may run on a sparse
    kernel, and an export on stock torch."""
    if [t.shape for t in found] != [t.shape for t in expected]:
        raise WorkbenchError(f"read back from {name}, the model's output has another shape.")
    largest = 0.0
    for own, wanted in zip(found, expected, strict=True):
        difference = _distance(own, wanted)
        if not difference <= (allowed := _rounding(wanted)):
            raise WorkbenchError(
                f"read back from {name}, the model's output differs from the original's by "
                f"{difference:.3g}, where rounding explains {allowed:.3g}. Nothing was exported."
            )
        largest = max(largest, difference)
    return largest


def _distance(a: Tensor, b: Tensor) -> float:
    wide = torch.promote_types(a.dtype, torch.float64)
    unequal = a != b  # which leaves out equal infinities
    return float((a[unequal].to(wide) - b[unequal].to(wide)).abs().max()) if unequal.any() else 0.0


def _rounding(output: Tensor) -> float:
    """Half of the dtype's digits, at the scale of the largest finite output."""
    if not (output.numel() and (output.is_floating_point() or output.is_complex())):
        return 0.0
    return math.sqrt(torch.finfo(output.dtype).eps) * float(output.abs().nan_to_num(0, 0).max())

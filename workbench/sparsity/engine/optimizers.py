"""What methods do with the user's optimizer: read its options, and make it forget."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from workbench.sparsity.engine import shards


def group_of(optimizer: Optimizer | None, parameter: Tensor) -> dict[str, Any]:
    """The options for this parameter. For one that the optimizer lacks, its defaults."""
    if optimizer is None:
        return {}
    own = (g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))
    return next(own, optimizer.defaults)


def forget_entries(optimizer: Optimizer | None, parameter: Tensor, entries: Tensor) -> None:
    for name, value in _entrywise_state(optimizer, parameter):
        if name != "step_size":  # Rprop's is a rate, and at zero it would never recover
            value.masked_fill_(entries, 0)


def mask_other_iterates(optimizer: Optimizer | None, parameter: Tensor, mask: Tensor) -> None:
    """A schedule-free optimizer's `z` and ASGD's `ax` are weights too, and may be swapped in."""
    for name, value in _entrywise_state(optimizer, parameter):
        if name in ("z", "ax"):
            value.masked_fill_(~mask, 0)


def _entrywise_state(
    optimizer: Optimizer | None, parameter: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """This rank's part of each tensor that has an entry for each of the parameter's."""
    for name, value in optimizer.state.get(parameter, {}).items() if optimizer else ():
        if isinstance(value, Tensor) and value.shape == parameter.shape:
            yield name, shards.local(value)


def forget_all(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, torch.optim.Adagrad):
        optimizer.state.clear()  # each makes its state afresh on the next step
        return
    for state in optimizer.state.values():  # but this one makes it in its constructor
        state["step"].zero_()
        state["sum"].fill_(optimizer.defaults["initial_accumulator_value"])

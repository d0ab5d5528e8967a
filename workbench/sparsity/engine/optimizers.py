"""Reads the user's optimizer, makes it forget, and trains what a method learns beside it."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adam import adam

from workbench.sparsity.engine import shards


def group_of(optimizer: Optimizer | None, parameter: Tensor) -> dict[str, Any]:
    """The options for this parameter. For one that the optimizer lacks, its defaults."""
    if optimizer is None:
        return {}
    own = (g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))
    return next(own, optimizer.defaults)


def forget_entries(optimizer: Optimizer | None, parameter: Tensor, entries: Tensor) -> None:
    for name, value in entrywise_state(optimizer, parameter).items():
        value.masked_fill_(entries, first_value(optimizer, parameter, name))


def first_value(optimizer: Optimizer | None, parameter: Tensor, name: str) -> float:
    """Of this state, for a weight that is new. Rprop's step size would never leave zero."""
    return float(group_of(optimizer, parameter).get("lr", 0)) if name == "step_size" else 0


def mask_other_iterates(optimizer: Optimizer | None, parameter: Tensor, mask: Tensor) -> None:
    """A schedule-free optimizer's `z` and ASGD's `ax` are weights too, and may be swapped in."""
    for name, value in entrywise_state(optimizer, parameter).items():
        if name in ("z", "ax"):
            value.masked_fill_(~mask, 0)


def state_of(optimizer: Optimizer | None, parameter: Tensor) -> dict[str, Any]:
    return optimizer.state.get(parameter, {}) if optimizer else {}


def entrywise_state(optimizer: Optimizer | None, parameter: Tensor) -> dict[str, Tensor]:
    """This rank's part of each tensor that has an entry for each of the parameter's."""
    return {
        name: shards.local(value)
        for name, value in state_of(optimizer, parameter).items()
        if isinstance(value, Tensor) and value.shape == parameter.shape
    }


def forget_all(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, torch.optim.Adagrad):
        optimizer.state.clear()  # each makes its state afresh on the next step
        return
    for state in optimizer.state.values():  # but this one makes it in its constructor
        state["step"].zero_()
        state["sum"].fill_(optimizer.defaults["initial_accumulator_value"])


def adam_step(values: list[Tensor], grads: list[Tensor], state: list[Any], lr: float) -> None:
    """With Adam's defaults. state: the two moments and the step counts; empty at first."""
    if not state:
        state += [list(map(torch.zeros_like, values)) for _ in range(2)]
        state.append([value.new_zeros((), dtype=torch.float32) for value in values])
    first, second, steps = state
    rule: Any = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0, "lr": lr}
    plain: Any = {"foreach": False, "amsgrad": False, "maximize": False}
    adam(values, grads, first, second, [], steps, **rule, **plain)


def step_like(
    optimizer: Any, options: dict[str, Any], values: list[Tensor], grads: Any, state: list[Any]
) -> None:
    """One step of another optimizer of the same class. state: its own, for each of the values."""
    twin = type(optimizer)([options | {"params": values, "fused": None}])
    for value, grad, own in zip(values, grads, state, strict=True):
        value.grad, twin.state[value] = grad, own
    twin.step()
    twin.zero_grad()

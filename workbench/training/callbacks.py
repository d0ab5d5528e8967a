"""The user's own code, called from the loop."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from workbench._errors import InputError, about, name_of, require_choice
from workbench.sparsity.sparsifier import Sparsifier

HOOKS = ("on_step", "on_evaluation", "on_checkpoint")


@dataclass(frozen=True)
class Event:
    step: int
    """The optimizer steps taken."""
    model: nn.Module
    optimizer: Optimizer
    sparsifier: Sparsifier
    metrics: dict[str, Any]
    path: Path
    """The run directory, or for `on_checkpoint` the file."""
    rank: int


class Callback:
    """Override any of these. With `state_dict` and `load_state_dict`, a callback's own state is
    checkpointed."""

    def on_step(self, event: Event) -> None:
        """After each optimizer step. `metrics` has this rank's `train/...` values, as tensors."""

    def on_evaluation(self, event: Event) -> None:
        """After each validation. `metrics` is the row about to be logged, and may be added to."""

    def on_checkpoint(self, event: Event) -> None:
        """Once a checkpoint is complete."""


class _FromFunction(Callback):
    def __init__(self, function: Callable[[Event], object]) -> None:
        self._function = function

    def on_step(self, event: Event) -> None:
        self._function(event)


def as_callback(callback: Any) -> Any:
    """A function is an `on_step`."""
    if isinstance(callback, type):
        raise InputError(f"give an instance of the callback {name_of(callback)}, not its class.")
    hooks = [name for name in dir(callback) if name.startswith("on_")]
    with about(f"callback {name_of(callback)}"):
        for name in hooks:
            if callable(getattr(callback, name)):
                require_choice("hook", name, HOOKS)
        if not (hooks or callable(callback)):
            raise InputError(f"it is not a function, and has none of {', '.join(HOOKS)}.")
    return callback if hooks else _FromFunction(callback)

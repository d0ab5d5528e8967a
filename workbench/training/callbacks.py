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
    """What a callback is given.

    Args:
        step: The optimizer steps taken so far.
        model, optimizer, sparsifier: The run's own, and not copies.
        metrics: By name. Each of `Callback`'s hooks says which.
        path: The run directory, or for `on_checkpoint` the checkpoint's file.
        rank: The number of this process. Callbacks are called on every rank.

    Example:
        >>> events = []
        >>> run = wb.train("+exp=smoke", "trainer.steps=3", callbacks=events.append)
        >>> [event.step for event in events]
        [1, 2, 3]
    """

    step: int
    model: nn.Module
    optimizer: Optimizer
    sparsifier: Sparsifier
    metrics: dict[str, Any]
    path: Path
    rank: int


class Callback:
    """Your own code in the training loop. Subclass this, and override any of its three hooks.

    If you give it `state_dict` and `load_state_dict`, its own state is checkpointed.

    Example:
        >>> class HeadNorm(wb.callbacks.Callback):
        ...     def on_evaluation(self, event):
        ...         event.metrics["head_norm"] = event.model.head.weight.detach().norm()
        >>> run = wb.train("+exp=smoke", "trainer.steps=4", callbacks=HeadNorm())
        >>> run.summary["metrics"]["head_norm"] > 0
        True
    """

    def on_step(self, event: Event) -> None:
        """Called after each optimizer step.

        Args:
            event: Its `metrics` has this rank's `train/...` values, as tensors.
        """

    def on_evaluation(self, event: Event) -> None:
        """Called after each validation.

        Args:
            event: Its `metrics` is the row about to be logged, and you may add to it.
        """

    def on_checkpoint(self, event: Event) -> None:
        """Called once a checkpoint is complete.

        Args:
            event: Its `path` is the file, and its `metrics` a copy of this step's row, if any.
        """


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

"""Ties a Sparsifier's work to `optimizer.step()` and `model.load_state_dict()`."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from workbench._internals.torch import steps_under_way


class Stepper(Protocol):
    counts_skipped_steps: bool

    def unmask(self) -> None:
        """Puts the dense weights in place."""

    def remask(self) -> None:
        """Puts the effective weights in place, under the same masks."""

    def before_step(self, grad_scale: float) -> None:
        """Does `unmask`, and the method's work on the finished gradient."""

    def after_step(self) -> None: ...


def hook_optimizer(
    optimizer: Optimizer, stepper: Stepper, first: Callable[[], None]
) -> list[RemovableHandle]:
    """`first` is called as each step begins."""

    def around(closure: Callable[[], Any]) -> Callable[[], Any]:
        """A closure runs inside the step, where it would otherwise see the dense weights."""

        def evaluate() -> Any:
            stepper.remask()
            loss = closure()
            stepper.before_step(1.0)
            return loss

        return evaluate

    def before(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if not _counts(optimizer, stepper):
            return None
        first()
        if len(args) > 1 and callable(args[1]):
            stepper.unmask()
            return (args[0], around(args[1]), *args[2:]), kwargs
        if callable(kwargs.get("closure")):
            stepper.unmask()
            return args, {**kwargs, "closure": around(kwargs["closure"])}
        scale = getattr(optimizer, "grad_scale", None)
        stepper.before_step(1.0 if scale is None else float(scale))
        return None

    def after(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if _counts(optimizer, stepper):
            stepper.after_step()

    return [
        optimizer.register_step_pre_hook(torch.compiler.disable(before)),
        optimizer.register_step_post_hook(torch.compiler.disable(after)),
    ]


def _counts(optimizer: Optimizer, stepper: Stepper) -> bool:
    """False for `super().step()`, and for a step that GradScaler has a fused optimizer skip."""
    if not stepper.counts_skipped_steps and bool(getattr(optimizer, "found_inf", None)):
        return False
    return steps_under_way(optimizer) <= 1


class LoadHook:
    """A hook on a module's loading or saving that does nothing in a copy or a pickle of it."""

    def __init__(self, callback: Callable[[], None] | None = None) -> None:
        self._callback = callback

    def __call__(self, module: torch.nn.Module, *details: object) -> None:
        if self._callback is not None:
            self._callback()

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadHook, ()

"""Sparse training in transformers' `Trainer`."""

import os
from typing import Any

from workbench._errors import needing_extra
from workbench._internals.huggingface import calling_handler
from workbench.integrations._session import Session
from workbench.sparsity.sparsifier import Sparsifier

with needing_extra("transformers", "workbench.integrations.transformers"):
    from transformers import DefaultFlowCallback, TrainerCallback

__all__ = ["SparsifyCallback"]

_OUR_NAMES = {"loss": "train/loss", "learning_rate": "train/lr", "grad_norm": "train/grad_norm"}


class SparsifyCallback(TrainerCallback):
    """Calls `wb.sparsify` as a `Trainer` begins, and adds the mask statistics to its logs.

    The Trainer's own checkpoints resume exactly.

    Args:
        out: A run directory to write, which `wb.explore` opens.
        **options: Those of `wb.sparsify`. `total_steps` is the Trainer's, unless it is given.

    Example:
        >>> from workbench.integrations.transformers import SparsifyCallback
        >>> callback = SparsifyCallback(method="gmp", pattern="unstructured", sparsity=0.8)
    """

    def __init__(self, *, out: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._session, self._training = Session("transformers", out, options), False

    @property
    def sparsifier(self) -> Sparsifier | None:
        """Once training has begun. It stays in place afterwards, until you finalize it."""
        return self._session.sparsifier

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Prunes the model, or takes up the masks of the checkpoint."""
        place = state.global_step, state.max_steps, state.is_world_process_zero
        self._session.begin(parts["model"], [parts["optimizer"]], *place)
        self._training = True
        if handler := calling_handler():  # the loggers come first, and would miss what we add
            rank = {DefaultFlowCallback: 0, type(self): 1}
            handler.callbacks = sorted(handler.callbacks, key=lambda own: rank.get(type(own), 2))

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Takes a snapshot of the masks, at each tenth of the run."""
        self._session.after_step(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Adds the statistics to each log of the training loss."""
        if not self._training:
            return
        logs = parts["logs"]
        named = ((_our_name(key), own) for key, own in logs.items())
        self._session.record({k: own for k, own in named if k and isinstance(own, int | float)})
        if "loss" in logs:
            logs.update(statistics := self._session.statistics())
            state.log_history[-1].update(statistics)

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Brings the run directory up to the checkpoint."""
        self._session.before_checkpoint()

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Finishes the run directory."""
        self._training = False
        self._session.end()


def _our_name(key: str) -> str | None:
    return key.replace("_", "/", 1) if key.startswith("eval_") else _OUR_NAMES.get(key)

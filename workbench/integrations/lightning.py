"""Sparse training in Lightning."""

import math
import os
import re
from typing import Any

from workbench._errors import needing_extra
from workbench.integrations._session import Session
from workbench.sparsity.sparsifier import Sparsifier

with needing_extra("lightning", "workbench.integrations.lightning"):
    from lightning.pytorch import Callback

__all__ = ["SparsifyCallback"]

_PREFIX = re.compile(r"^(train|val|valid|validation|eval)[_/]")


class SparsifyCallback(Callback):
    """Calls `wb.sparsify` as a fit begins, and sends the mask statistics to the loggers.

    Lightning's own checkpoints resume exactly.

    Args:
        out: A run directory to write, which `wb.explore` opens.
        **options: Those of `wb.sparsify`. `total_steps` is Lightning's, unless it is given.

    Example:
        >>> from workbench.integrations.lightning import SparsifyCallback
        >>> callback = SparsifyCallback(method="rigl", pattern="unstructured", sparsity=0.9)
    """

    def __init__(self, *, out: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._session, self._step = Session("lightning", out, options), 0

    @property
    def sparsifier(self) -> Sparsifier | None:
        """Once training has begun. It stays in place afterwards, until you finalize it."""
        return self._session.sparsifier

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Prunes the model, or takes up the masks of the checkpoint."""
        total, self._step = trainer.estimated_stepping_batches, _steps_taken(trainer)
        if total == trainer.max_steps:  # which counts the steps of every optimizer
            total = -(-total // max(1, len(trainer.optimizers)))
        place = self._step, int(total) if 0 < total < math.inf else None, trainer.is_global_zero
        self._session.begin(pl_module, trainer.optimizers, *place)

    def on_train_batch_end(self, trainer: Any, *details: Any, **named: Any) -> None:
        """Logs the statistics every `log_every_n_steps`, and takes snapshots of the masks."""
        if (step := _steps_taken(trainer)) == self._step:  # gradients are still accumulating
            return
        self._step = step
        self._session.after_step(step)
        if trainer.log_every_n_steps and step % trainer.log_every_n_steps == 0:
            statistics = self._session.statistics()
            for logger in trainer.loggers:
                logger.log_metrics(statistics, step - 1)  # as Lightning numbers its own
            self._record(trainer, validation=False)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        """Copies the validation metrics into the run directory."""
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._record(trainer, validation=True)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        """Brings the run directory up to the checkpoint."""
        self._session.before_checkpoint()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Finishes the run directory."""
        self._session.end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Notes in the run directory why training ended."""
        self._session.fail(exception)

    def _record(self, trainer: Any, validation: bool) -> None:
        """`val_loss` is `eval/loss` in a run directory, and `loss` or `train_loss` `train/loss`."""
        for key, value in trainer.callback_metrics.items():
            name = _PREFIX.sub("", key)
            if validation == (name != key and not key.startswith("train")) and value.numel() == 1:
                self._session.record({f"{'eval' if validation else 'train'}/{name}": float(value)})


def _steps_taken(trainer: Any) -> int:
    return trainer.global_step // max(1, len(trainer.optimizers))

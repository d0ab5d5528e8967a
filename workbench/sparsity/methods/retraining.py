"""Magnitude pruning with training that starts over.

ASP trains dense, prunes, and trains again from fresh optimizer state. Mishra et al. 2021.
AC/DC alternates sparse phases with dense ones. Peste et al. 2021.
IMP prunes in rounds, and rewinds the survivors after each. Frankle & Carbin 2019, Frankle et al.
2020.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench._errors import InputError, require_type
from workbench.sparsity.engine import optimizers, shards
from workbench.sparsity.engine.context import Context
from workbench.sparsity.engine.sparse_param import SparseParam
from workbench.sparsity.engine.timeline import Timeline, check_duration, to_steps
from workbench.sparsity.methods.fixed import Magnitude
from workbench.sparsity.schedules import Alternating, OneShot, Rounds, Schedule


def _fresh_optimizers(layers: Sequence[SparseParam]) -> None:
    for optimizer in {layer.optimizer() for layer in layers}:
        if optimizer is not None:
            optimizers.forget_all(optimizer)


@dataclass(frozen=True)
class ASP(Magnitude):
    name = "asp"
    _joint = True

    def default_schedule(self) -> Schedule:
        return OneShot(at=0.5)

    def _after_masks(self, layers: Sequence[SparseParam], changed: bool) -> None:
        if changed and layers[0].sparse and layers[0].history is None:  # the first masks
            _fresh_optimizers(layers)

    def _rate_clock(self, timeline: Timeline, step: int, total_steps: int) -> tuple[int, int]:
        if step < timeline.start:
            return step, timeline.start
        return step - timeline.start, max(1, total_steps - timeline.start)


@dataclass(frozen=True, kw_only=True)
class ACDC(Magnitude):
    """Pruned weights restart from zero, and with `reset_optimizer` so does the optimizer's
    state."""

    reset_optimizer: bool = True

    name = "acdc"
    _joint = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_type("reset_optimizer", self.reset_optimizer, bool, "true or false")

    def default_schedule(self) -> Schedule:
        return Alternating()

    def _after_masks(self, layers: Sequence[SparseParam], changed: bool) -> None:
        if changed and not layers[0].sparse and self.reset_optimizer:
            _fresh_optimizers(layers)


@dataclass(frozen=True, kw_only=True)
class IMP(Magnitude):
    """Each pruning takes the whole model back to where it stood after `rewind`, with fresh
    optimizer state. With None, the weights stay, and only the learning rate starts over."""

    rate: float = 0.2
    rewind: float | None = 0

    name = "imp"
    _joint = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_duration("rewind", self.rewind or 0)
        self.default_schedule()

    def default_schedule(self) -> Schedule:
        return Rounds(self.rate, warmup=self.rewind or 0)

    def _rewind_step(self, timeline: Timeline) -> int:
        return to_steps("rewind", self.rewind or 0, timeline.total)

    def _check(self, layers: Sequence[SparseParam]) -> None:
        super()._check(layers)
        timeline = layers[0].context.timeline
        if timeline.total is None:
            raise InputError("method 'imp' divides the run into rounds, so give total_steps.")
        if (prunings := timeline.rises) and prunings[0] <= self._rewind_step(timeline):
            raise InputError(
                f"rewind (step {self._rewind_step(timeline)}) must come before the first round "
                f"ends, at step {prunings[0]}."
            )

    def _after_masks(self, layers: Sequence[SparseParam], changed: bool) -> None:
        context, step = layers[0].context, min(layer.step for layer in layers)
        if self.rewind is not None and step == self._rewind_step(context.timeline):
            context.state["rewind"] = {
                name: shards.whole(tensor).to("cpu", copy=True)
                for name, tensor in _tensors(context).items()
            }
        # A pruning that closes the run is not undone, since nothing would train the ticket.
        if changed and step in context.timeline.rises and step != context.timeline.total:
            _fresh_optimizers(layers)
            if self.rewind is not None:
                self._take_back(layers)

    def _take_back(self, layers: Sequence[SparseParam]) -> None:
        context = layers[0].context
        for layer in layers:
            layer.expose()
        with torch.no_grad():
            for name, tensor in _tensors(context).items():
                earlier = context.state["rewind"][name].to(tensor.device)
                shards.local(tensor).copy_(shards.split(earlier, tensor))

    def _rate_clock(self, timeline: Timeline, step: int, total_steps: int) -> tuple[int, int]:
        bounds = [0, *timeline.rises, total_steps]
        done = bisect.bisect_right(timeline.rises, step)
        skipped = self._rewind_step(timeline) if done else 0
        return skipped + step - bounds[done], max(1, skipped + bounds[done + 1] - bounds[done])


def _tensors(context: Context) -> dict[str, Tensor]:
    return dict(context.model.named_parameters()) | dict(context.model.named_buffers())

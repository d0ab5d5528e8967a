"""STE in which pruned weights fade out: the layer computes with W * (mask + delta * (1 - mask)).

Delta falls from 1 to 0, and the gradient passes straight through. Kao et al. 2022; Bambhaniya et
al. 2024.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench._errors import InputError, require_choice
from workbench.sparsity.engine.sparse_param import SparseParam, refresh_by_magnitude
from workbench.sparsity.engine.timeline import Timeline, check_duration, to_steps
from workbench.sparsity.methods.ste import STE

_LAST_DELTA = 1e-3  # an exponential never reaches zero, so it is cut off here


@dataclass(frozen=True)
class Decaying(STE):
    """The mask is hard after `duration`, or after `finalize`. As a fraction, that is one of the
    steps between any warm-up and any dense finish."""

    shape: str = "linear"
    duration: float = 0.75

    name = "decaying"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("shape", self.shape, ["linear", "exponential"])
        check_duration("duration", self.duration)

    def _span(self, timeline: Timeline) -> int:
        last = timeline.end or timeline.total
        room = None if last is None else last - timeline.start
        span = to_steps("duration", self.duration, room) if room != 0 else 0
        if room is not None and span > room:
            raise InputError(f"duration is {span} steps, but only {room} are sparse.")
        return span

    def _check(self, layers: Sequence[SparseParam]) -> None:
        self._span(layers[0].context.timeline)

    def _delta(self, layer: SparseParam) -> float:
        timeline = layer.context.timeline
        taken, span = layer.step - timeline.start, self._span(timeline)
        if taken >= span:
            return 0.0
        return 1 - taken / span if self.shape == "linear" else _LAST_DELTA ** (taken / span)

    def _refresh_by_magnitude(self, layers: Sequence[SparseParam]) -> None:
        refresh_by_magnitude(layers, prune=not any(map(self._delta, layers)))

    def _effective(self, layer: SparseParam) -> Tensor | None:
        delta = self._delta(layer)
        return torch.where(layer.mask, layer.weight, layer.weight * delta) if delta else None

    def _leaks(self, layer: SparseParam) -> str | None:
        return None if layer.written is None else "its pruned weights are still fading"

    def _finalize(self, layer: SparseParam) -> None:
        if layer.written is not None:
            layer.expose()
            layer.write(None)

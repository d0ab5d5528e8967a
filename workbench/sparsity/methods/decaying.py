"""STE in which pruned weights fade out: the layer computes with W * (mask + delta * (1 - mask)).

Delta falls from 1 to 0, and the gradient passes straight through. Kao et al. 2022; Bambhaniya et
al. 2024.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

import workbench as wb
from workbench.methods import (
    STE,
    Layers,
    LayerView,
    Timeline,
    Traits,
    require_choice,
    require_duration,
)

_LAST_DELTA = 1e-3  # an exponential never reaches zero, so it is cut off here


@dataclass(frozen=True)
class Decaying(STE):
    """STE in which the pruned weights fade out. `finalize` ends the fade.

    Args:
        shape: "linear" or "exponential".
        duration: The steps that the fade takes, or its fraction of the sparse phase.
        mvue, score: As for `STE`.

    Example:
        >>> method = wb.methods.Decaying("exponential", duration=0.5)
    """

    shape: str = "linear"
    duration: float = 0.75

    name = "decaying"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("shape", self.shape, ["linear", "exponential"])
        require_duration("duration", self.duration)

    def traits(self) -> Traits:
        return replace(super().traits(), leak="its pruned weights are still fading")

    def setup(self, layers: Layers) -> None:
        self._span(layers.timeline)

    def _span(self, timeline: Timeline) -> int:
        last = timeline.end or timeline.total
        room = None if last is None else last - timeline.start
        span = timeline.steps("duration", self.duration, of=room) if room != 0 else 0
        if room is not None and span > room:
            raise wb.InputError(f"duration is {span} steps, but only {room} are sparse.")
        return span

    def effective(self, layer: LayerView) -> Tensor | None:
        taken, span = layer.step - layer.timeline.start, self._span(layer.timeline)
        if taken >= span:
            return None
        delta = 1 - taken / span if self.shape == "linear" else _LAST_DELTA ** (taken / span)
        weight = layer.weight
        return torch.where(layer.mask, weight, weight * delta)

    def finalize(self, layer: LayerView) -> Tensor:
        return layer.weight

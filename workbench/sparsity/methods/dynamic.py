"""Prune and grow: drop the least of the live weights, and grow as many elsewhere, from zero.

SET grows at random. Mocanu et al. 2018.
RigL grows where the dense gradient is largest. Evci et al. 2020.
SRigL keeps every live neuron's fan-in equal, and removes the neurons that have too few salient
weights. Lasby et al. 2024.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.methods import (
    Layers,
    LayerView,
    Method,
    Score,
    Traits,
    demoted,
    from_rows,
    require_number,
    rows,
    top,
)
from workbench.patterns import FanIn, Pattern
from workbench.schedules import Constant, Cosine, Schedule


@dataclass(frozen=True)
class RigL(Method):
    """Drops the smallest weights, and grows as many where the dense gradient is largest.

    A run that is sparse from its first step starts from random masks, and any other from the `drop`
    scores. A weight that is dropped and grown at once keeps its value.

    Args:
        drop_fraction: The share of the live weights that a refresh drops, before the schedule's
            own factor.
        drop: The `Score` whose lowest are dropped.
        grow: The `Score` whose highest grow.

    Example:
        >>> method = wb.methods.RigL(drop_fraction=0.2, grow=lambda grad: grad.square())
    """

    drop_fraction: float = 0.3
    drop: str | Callable[..., Tensor] = "magnitude"
    grow: str | Callable[..., Tensor] = "gradient"

    name = "rigl"

    def __post_init__(self) -> None:
        require_number("drop_fraction", self.drop_fraction, 0, 1)
        Score(self.drop, "drop")
        Score(self.grow, "grow")

    def traits(self) -> Traits:
        reads = Score(self.drop).may_read_grad or Score(self.grow).may_read_grad
        return Traits(reads_grad=reads, needs_optimizer=True)

    def default_schedule(self) -> Schedule:
        return Cosine(end=0.75, refresh_every="auto")

    def scores(self, layer: LayerView) -> Tensor:
        if layer.step == 0:
            return layer.random()
        drop = Score(self.drop)
        return demoted(drop(layer) if drop.is_ready(layer) else layer.weight.abs_(), layer.mask)

    def update_all(self, layers: Layers) -> Iterable[tuple[LayerView, Any]]:
        if any(layer.resized for layer in layers):  # otherwise each layer keeps its count
            layers.allocate(self.scores)
        return ((layer, self.update(layer)) for layer in layers)

    def update(self, layer: LayerView) -> Tensor | None:
        timeline, resized = layer.timeline, layer.resized
        drop, grow = Score(self.drop), Score(self.grow)
        mask = layer.choose(self.scores(layer)) if resized else layer.mask
        # What grew at the very end would never be trained.
        moves = timeline.refreshes(layer.step) and layer.step != timeline.total and not layer.first
        if not (moves and drop.is_ready(layer) and grow.is_ready(layer)):
            return mask if resized else None
        fraction = self.drop_fraction * timeline.drop_factor(layer.step)
        survivors = layer.drop(mask, drop(layer), fraction)
        return self._refill(layer, mask, survivors, grow(layer))

    def _refill(self, layer: LayerView, mask: Tensor, survivors: Tensor, growth: Tensor) -> Tensor:
        return layer.grow(survivors, growth, int(torch.count_nonzero(mask)))


def _finite(scores: Tensor) -> Tensor:
    return scores.to(torch.promote_types(scores.dtype, torch.float32)).nan_to_num(0)


@dataclass(frozen=True)
class SET(RigL):
    """Drops the smallest weights, and grows as many at random in other places.

    Args:
        drop_fraction, drop: As for `RigL`.
        grow: As for `RigL`. What has just been dropped grows only if nothing else is free.

    Example:
        >>> method = wb.methods.SET(drop_fraction=0.1)
    """

    grow: str | Callable[..., Tensor] = "random"

    name = "set"

    def default_schedule(self) -> Schedule:
        return Constant(refresh_every=0.01)

    def _refill(self, layer: LayerView, mask: Tensor, survivors: Tensor, growth: Tensor) -> Tensor:
        return super()._refill(layer, mask, survivors, demoted(_finite(growth), ~mask))


@dataclass(frozen=True, kw_only=True)
class SRigL(RigL):
    """RigL with the same number of weights for every live neuron. It needs pattern `fan_in`.

    Args:
        drop_fraction, drop, grow: As for `RigL`.
        min_salient: A weight is salient if RigL would keep or grow it. A neuron with fewer than
            this times the fan-in is removed, except in the last layer, and the rest share its
            weights.

    Example:
        >>> method = wb.methods.SRigL(min_salient=0.5)
    """

    min_salient: float = 0.3

    name = "srigl"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("min_salient", self.min_salient, 0, 1)

    def objection(self, pattern: Pattern) -> str | None:
        return None if isinstance(pattern, FanIn) else "pattern 'fan_in'"

    def _refill(self, layer: LayerView, mask: Tensor, survivors: Tensor, growth: Tensor) -> Tensor:
        growth = _finite(growth)
        ranked, fan_ins = rows(growth.masked_fill(survivors, math.inf)), rows(mask).sum(1)
        if layer.resized or "budget" not in layer.state:
            layer.state["budget"] = int(fan_ins.sum())  # which rounding must not wear away
        if not (budget := layer.state["budget"]):
            return mask
        salient = top(ranked.flatten(), int(fan_ins.sum())).view(ranked.shape).sum(1)
        least = 0 if layer.is_last else self.min_salient * int(fan_ins.max())
        count = max(int((salient >= least).sum()), math.ceil(budget / ranked.shape[1]))
        live = top(salient, min(count, budget))
        # A neuron's fan-in may fall, and then its own weakest weights go.
        fan_in = budget // int(live.sum())
        stay = rows(survivors)
        if int(stay.sum(1).max()) > fan_in:
            stay = stay & top(rows(demoted(self.scores(layer), survivors)), fan_in)
            ranked = rows(growth).masked_fill(stay, math.inf)
        return from_rows(top(ranked, fan_in) & live[:, None], mask.shape)

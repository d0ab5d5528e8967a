"""Prune and grow: drop the least of the live weights, and grow as many elsewhere, from zero.

SET grows at random. Mocanu et al. 2018.
RigL grows where the dense gradient is largest. Evci et al. 2020.
SRigL keeps every live neuron's fan-in equal, and removes the neurons that have too few salient
weights. Lasby et al. 2024.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench._errors import require_number
from workbench.patterns import FanIn, Pattern, Unstructured
from workbench.patterns._adjustable import Units
from workbench.patterns._protocol import is_adjustable
from workbench.patterns._ranking import summable, top
from workbench.patterns._stack import from_rows, rows
from workbench.sparsity import scores
from workbench.sparsity.engine.sparse_param import SparseParam
from workbench.sparsity.interface.layer_view import LayerView
from workbench.sparsity.interface.method import Method
from workbench.sparsity.schedules import Constant, Cosine, Schedule


@dataclass(frozen=True)
class RigL(Method):
    """A run that is sparse from its first step starts from random masks. Any other starts from the
    `drop` scores. A weight that is dropped and grown at once keeps its value."""

    drop_fraction: float = 0.3
    drop: scores.Score = "magnitude"
    grow: scores.Score = "gradient"

    name = "rigl"
    _regrows_dropped = True

    def __post_init__(self) -> None:
        require_number("drop_fraction", self.drop_fraction, 0, 1)
        scores.check_score("drop", self.drop)
        scores.check_score("grow", self.grow)

    def default_schedule(self) -> Schedule:
        return Cosine(end=0.75, refresh_every="auto")

    @property
    def _needs_optimizer(self) -> bool:
        return True

    @property
    def _reads_gradient(self) -> bool:
        return any(map(scores.may_read_gradient, (self.drop, self.grow)))

    def scores(self, layer: LayerView) -> Tensor:
        if layer.step == 0:
            return layer.random()
        score = "magnitude" if scores.lacks_gradient(layer, self.drop) else self.drop
        return scores.demoted(scores.evaluate(score, layer), layer.mask)

    def _allocate(self, layers: Sequence[SparseParam]) -> None:
        """Otherwise each layer keeps its count."""
        if any(_is_resized(LayerView(layer)) for layer in layers):
            super()._allocate(layers)

    def update(self, layer: LayerView) -> Tensor | None:
        timeline, resized = layer._layer.context.timeline, _is_resized(layer)
        mask = layer.choose(self.scores(layer)) if resized else layer.mask
        # What grew at the very end would never be trained.
        moves = timeline.refreshes(layer.step) and layer.step != timeline.total and not layer.first
        if (
            not moves
            or scores.lacks_gradient(layer, self.drop)
            or scores.lacks_gradient(layer, self.grow)
        ):
            return mask if resized else None
        fraction = self.drop_fraction * timeline.drop_factor(layer.step)
        survivors = _survivors(layer, mask, scores.evaluate(self.drop, layer), fraction)
        growth = scores.evaluate(self.grow, layer)
        growth = growth.to(summable(growth)).nan_to_num(0)
        if not self._regrows_dropped:
            growth = scores.demoted(growth, ~mask)
        return self._refill(layer, mask, survivors, growth)

    def _refill(self, layer: LayerView, mask: Tensor, survivors: Tensor, growth: Tensor) -> Tensor:
        pattern, count = layer.pattern, int(torch.count_nonzero(mask))
        if isinstance(pattern, Unstructured):
            free, room = ~pattern._pool(survivors), count - int(torch.count_nonzero(survivors))
            grown = layer._layer.backend.top(pattern._pool(growth), room, among=free)
            return survivors | pattern._spread(grown, mask.shape)
        if is_adjustable(pattern):
            pattern = pattern.at(1 - count / mask.numel())
        ranked = growth.masked_fill(survivors, math.inf)
        return layer._layer.backend.choose(ranked, pattern, by_sign=True)


def _is_resized(layer: LayerView) -> bool:
    return layer.first or layer._layer.context.timeline.changes(layer.step, layer._layer.target)


def _survivors(layer: LayerView, mask: Tensor, worth: Tensor, fraction: float) -> Tensor:
    """The mask without the lowest `fraction` of its weights, or of its blocks or channels."""
    units = layer.pattern if isinstance(layer.pattern, Units) else Unstructured()
    live = units._pool(mask).bool()
    count = int(torch.count_nonzero(live))
    count -= math.floor(fraction * count + 1e-9)
    stay = layer._layer.backend.top(units._pool(worth), count, among=live)
    return units._spread(stay, mask.shape)


@dataclass(frozen=True)
class SET(RigL):
    """What has just been dropped grows only if nothing else is free."""

    grow: scores.Score = "random"

    name = "set"
    _regrows_dropped = False

    def default_schedule(self) -> Schedule:
        return Constant(refresh_every=0.01)


@dataclass(frozen=True, kw_only=True)
class SRigL(RigL):
    """A weight is salient if RigL would keep it or grow it. A neuron with fewer than `min_salient`
    times the fan-in is removed, except in the model's last layer, and the rest share its
    weights."""

    min_salient: float = 0.3

    name = "srigl"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("min_salient", self.min_salient, 0, 1)

    def _objection(self, pattern: Pattern) -> str | None:
        return None if isinstance(pattern, FanIn) else "pattern 'fan_in'"

    def _refill(self, layer: LayerView, mask: Tensor, survivors: Tensor, growth: Tensor) -> Tensor:
        ranked, fan_ins = rows(growth.masked_fill(survivors, math.inf)), rows(mask).sum(1)
        if _is_resized(layer) or "budget" not in layer.state:
            layer.state["budget"] = int(fan_ins.sum())  # which rounding must not wear away
        if not (budget := layer.state["budget"]):
            return mask
        salient = top(ranked.flatten(), int(fan_ins.sum())).view(ranked.shape).sum(1)
        least = 0 if _is_last(layer._layer) else self.min_salient * int(fan_ins.max())
        count = max(int((salient >= least).sum()), math.ceil(budget / ranked.shape[1]))
        live = top(salient, min(count, budget))
        # A neuron's fan-in may fall, and then its own weakest weights go.
        fan_in = budget // int(live.sum())
        stay = rows(survivors)
        if int(stay.sum(1).max()) > fan_in:
            stay = stay & top(rows(scores.demoted(self.scores(layer), survivors)), fan_in)
            ranked = rows(growth).masked_fill(stay, math.inf)
        return from_rows(top(ranked, fan_in) & live[:, None], mask.shape)


def _is_last(layer: SparseParam) -> bool:
    return layer.parameter is [p for p in layer.context.model.parameters() if p.ndim > 1][-1]

"""Cannistraci-Hebb training: grow the links that the mask's own shape predicts, with no gradient.

With A the surviving mask, C = A A^T counts the inputs that two outputs share, and d = A 1. Then
Q_uv = [C_uv > 0] (C_uv + 1) / max(d_v - C_uv, 1), Q' is the same of A^T, and a place scores
Q A + (Q' A^T)^T, which is CH2-L3n. Zhang et al. 2024, 2025.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import workbench as wb
from workbench.methods import (
    Layers,
    LayerView,
    Method,
    Traits,
    demoted,
    from_rows,
    require_number,
    require_type,
    rows,
)
from workbench.schedules import Cosine, Schedule

_TINY = 1e-30  # so that a zero has a logarithm, and is drawn only once nothing else is left


@dataclass(frozen=True)
class CHT(Method):
    """Drops small weights and those of dead neurons, and grows where neighbours suggest a link.

    Args:
        drop_fraction: The share of the live weights that a refresh drops, before the schedule's
            own factor.
        sample: Draw the survivors in proportion to |w|^T, where T rises from 1 to 3, and the new
            links in proportion to their scores, as CHTs does. Otherwise take the highest.

    Example:
        >>> method = wb.methods.CHT(sample=False)
    """

    drop_fraction: float = 0.3
    sample: bool = True

    name = "cht"

    def __post_init__(self) -> None:
        require_number("drop_fraction", self.drop_fraction, 0, 1)
        require_type("sample", self.sample, bool, "true or false")

    def traits(self) -> Traits:
        return Traits(needs_optimizer=True, together=True, reads_grad=False)

    def default_schedule(self) -> Schedule:
        return Cosine(end=0.75, refresh_every="auto")

    def setup(self, layers: Layers) -> None:
        if layers.timeline.total is None:
            raise wb.InputError(f"method {self.name!r} follows the run's length: give total_steps.")

    def scores(self, layer: LayerView) -> Tensor:
        return demoted(layer.weight.abs_(), layer.mask) if layer.step else layer.random()

    def update_all(self, layers: Layers) -> Iterable[tuple[LayerView, Any]]:
        timeline, step, total = layers.timeline, layers.step, layers.timeline.total or 0
        if any(layer.resized for layer in layers):  # otherwise each layer keeps its count
            layers.allocate(self.scores)
        masks = {x: x.choose(self.scores(x)) if x.resized else x.mask for x in layers}
        # What grew at the very end would never be trained.
        if layers[0].first or step >= total or not timeline.refreshes(step):
            return masks.items()
        fraction = self.drop_fraction * timeline.drop_factor(step)
        power = 1 + 2 * step / (timeline.freeze or total)
        survivors = layers.on_paths(
            {
                x: x.drop(mask, self._drawn(x, x.weight, power), fraction)
                for x, mask in masks.items()
            }
        )
        for layer, mask in masks.items():
            links = rows(survivors[layer]).float()
            predicted = from_rows(_by_neighbours(links) + _by_neighbours(links.T).T, layer.shape)
            count = int(torch.count_nonzero(mask))
            masks[layer] = layer.grow(survivors[layer], self._drawn(layer, predicted), count)
        return masks.items()

    def _drawn(self, layer: LayerView, sizes: Tensor, power: float = 1) -> Tensor:
        """The highest of these are a sample without replacement, in proportion to |sizes|^power."""
        if not self.sample:
            return sizes.abs()
        gumbel = -(-layer.random().clamp_(min=_TINY).log()).log()
        return power * sizes.abs().float().clamp_(min=_TINY).log() + gumbel


def _by_neighbours(links: Tensor) -> Tensor:
    shared = links @ links.T
    return ((shared > 0) * (shared + 1) / (links.sum(1) - shared).clamp(min=1)) @ links

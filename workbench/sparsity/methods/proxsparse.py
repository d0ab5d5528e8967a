"""ProxSparse: learn a 2:4 mask by training a copy of the weights toward 2:4, and keep only that.

Each step of AdamW is followed by the proximal step of R = |w1 w2 w3| + |w2 w3 w4| + |w3 w4 w1| +
|w4 w1 w2| in each group, which is zero just for 2:4. Liu et al. 2025.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import workbench as wb
from workbench.methods import (
    Layers,
    LayerView,
    Method,
    Traits,
    from_tiles,
    require_int,
    require_number,
    tiles,
)
from workbench.patterns import NM, Pattern

_STEPS_WITH_NO_RUN, _SWEEPS, _EPSILON = 400, 20, 1e-8


@dataclass(frozen=True)
class ProxSparse(Method):
    """Learns a 2:4 mask on the calibration batches. The weights that stay keep their values.

    Args:
        steps: How long it learns: by default `total_steps`, or else 400.
        lr: AdamW's learning rate for the copy.
        strength: The factor on R. The authors use 0.2 to 25, depending on the model.
        anchor: The factor on a loss that holds the large weights near their first values.

    Example:
        >>> method = wb.methods.ProxSparse(steps=100, strength=1.0)
    """

    steps: int | None = None
    lr: float = 1e-4
    strength: float = 0.25
    anchor: float = 0.0

    name = "proxsparse"

    def __post_init__(self) -> None:
        require_int("steps", self.steps or 0, least=0)
        for option in ("lr", "strength", "anchor"):
            require_number(option, getattr(self, option))

    def traits(self) -> Traits:
        return Traits(fixed=True, together=True, reads_grad=False)

    def objection(self, pattern: Pattern) -> str | None:
        return None if pattern == NM(2, 4) else "pattern '2:4'. For other N:M, use 'maskllm'"

    def setup(self, layers: Layers) -> None:
        layers.require_data()
        if layers.timeline.gradual:
            raise wb.InputError(f"method {self.name!r} learns whole masks, so it takes no ramp.")

    def for_dry_run(self) -> Method:
        return replace(self, steps=1)

    def update_all(self, layers: Layers) -> Iterable[tuple[LayerView, Any]]:
        steps = layers.timeline.total or _STEPS_WITH_NO_RUN if self.steps is None else self.steps
        with layers.trial():
            starts = {layer: layer.weight for layer in layers}
            wide = {x: torch.promote_types(own.dtype, torch.float32) for x, own in starts.items()}
            copies = {x: own.to(wide[x], copy=True).requires_grad_() for x, own in starts.items()}
            optimizer = torch.optim.AdamW(copies.values(), self.lr, weight_decay=0)
            for batch in itertools.islice(itertools.cycle(layers.batches()), steps):
                optimizer.zero_grad()
                with layers.holding({x: own.to(starts[x].dtype) for x, own in copies.items()}):
                    loss = layers.loss(batch)
                    for layer, own in copies.items() if self.anchor else ():
                        loss = loss + self.anchor * _drift(own, starts[layer]).to(loss.device)
                    loss.backward(inputs=list(copies.values()))
                optimizer.step()
                for own in map(Tensor.detach, copies.values()):
                    own.copy_(from_tiles(_proximal(tiles(own, 1, 4, 0), self.strength), own.shape))
        return [(layer, layer.choose(own.abs())) for layer, own in copies.items()]


def _drift(weight: Tensor, start: Tensor) -> Tensor:
    first = start.to(weight.dtype)
    away_from_zero = first + torch.where(first < 0, -_EPSILON, _EPSILON)
    return (weight / away_from_zero * (weight - first)).square().sum()


def _proximal(groups: Tensor, strength: float) -> Tensor:
    """The z with the least |z - w|^2 / 2 + strength * R(z), for each w along the last axis.

    It keeps the largest two, three or four, and each of those cases is solved entry by entry.
    """
    sizes, order = groups.abs().sort(dim=-1, descending=True, stable=True)
    w, candidates = sizes.movedim(-1, 0).contiguous(), []
    for count in (2, 3, 4):
        z = [own if place < count else torch.zeros_like(own) for place, own in enumerate(w)]
        for place in list(range(count)) * (_SWEEPS if count > 2 else 0):
            a, b, c = z[:place] + z[place + 1 :]
            z[place] = (w[place] - strength * (a * b + c * (a + b))).relu_()
        candidates.append(torch.stack(z))
    stacked = torch.stack(candidates)
    a, b, c, d = stacked.unbind(1)
    costs = (stacked - w).square().sum(1) / 2 + strength * (a * b * (c + d) + c * d * (a + b))
    best = stacked.take_along_dim(costs.argmin(0)[None, None], 0)[0]
    return torch.empty_like(sizes).scatter_(-1, order, best.movedim(0, -1)).copysign_(groups)

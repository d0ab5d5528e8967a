"""MaskLLM: with the weights frozen, learn which mask each group takes, through a Gumbel softmax.

The loss is the task's, less `regularisation` times the energy kept. Fang et al. 2024.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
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

_MOST_CANDIDATES = 90  # those of 2:4t
_STEPS_WITH_NO_RUN = 2000
_FIRST_DEVIATION = 0.01


@dataclass(frozen=True)
class MaskLLM(Method):
    """Learns each group's N:M mask on the calibration batches, with the weights frozen.

    Args:
        steps: How long it learns: by default `total_steps`, or else 2,000.
        lr: Adam's learning rate for the logits.
        kappa: The first and the last scale of the logits.
        tau: The first and the last temperature.
        prior: The head start of the magnitude mask.
        regularisation: The reward for the energy that is kept.

    Example:
        >>> method = wb.methods.MaskLLM(steps=500, prior=0)
    """

    steps: int | None = None
    lr: float = 5e-4
    kappa: Sequence[float] = (100.0, 500.0)
    tau: Sequence[float] = (4.0, 0.05)
    prior: float = 3.0
    regularisation: float = 1e-5

    name = "maskllm"

    def __post_init__(self) -> None:
        if self.steps is not None:
            require_int("steps", self.steps, least=0)
        for option in ("lr", "prior", "regularisation"):
            require_number(option, getattr(self, option))
        for option, ends in (("kappa", self.kappa), ("tau", self.tau)):
            if not (isinstance(ends, list | tuple) and len(ends) == 2):
                raise wb.InputError(f"{option} must be a first and a last value, not {ends!r}.")
            for end in ends:
                require_number(option, end, least=1e-6)

    def traits(self) -> Traits:
        return Traits(fixed=True, together=True, reads_grad=False)

    def objection(self, pattern: Pattern) -> str | None:
        if isinstance(pattern, NM):
            small = pattern.m <= 4 if pattern.transposable else True
            if small and math.comb(pattern.m, pattern.n) <= _MOST_CANDIDATES:
                return None
        return (
            f"an N:M pattern with at most {_MOST_CANDIDATES} masks to a group, such as 2:4 or 4:8"
        )

    def setup(self, layers: Layers) -> None:
        layers.require_data()
        if layers.timeline.gradual:
            raise wb.InputError("method 'maskllm' learns whole N:M masks, so it takes no ramp.")

    def for_dry_run(self) -> Method:
        return replace(self, steps=1)

    def update_all(self, layers: Layers) -> Iterable[tuple[LayerView, Any]]:
        steps = layers.timeline.total or _STEPS_WITH_NO_RUN if self.steps is None else self.steps
        batches = itertools.cycle(layers.batches())
        with layers.trial():
            groups = {layer: _Groups(layer, self.prior) for layer in layers}
            logits = [own.logits for own in groups.values()]
            optimizer = torch.optim.Adam(logits, self.lr)
            for step in range(steps):
                done = step / max(1, steps - 1)
                kappa, tau = (
                    first + (last - first) * done for first, last in (self.kappa, self.tau)
                )
                weights = {layer: own.sample(kappa, tau) for layer, own in groups.items()}
                optimizer.zero_grad()
                with layers.holding(weights) as held:
                    loss = layers.loss(next(batches))
                    energy = sum(w.float().square().sum().to(loss.device) for w in held)
                    (loss - self.regularisation * energy).backward(inputs=logits)
                optimizer.step()
        return ((layer, own.mask(own.likeliest()).bool()) for layer, own in groups.items())


class _Groups:
    """One layer's logits: (candidates, groups), which is the order in which a softmax is fast."""

    def __init__(self, layer: LayerView, prior: float) -> None:
        assert isinstance(layer.pattern, NM)
        self._weight = layer.weight
        device = self._weight.device
        self._generator = torch.Generator(device).manual_seed(layer.generator.initial_seed())
        self._candidates = _candidates(layer.pattern).to(device)
        start = tiles(layer.choose(self._weight.abs()), *_tile(layer.pattern), False)
        self._tiled = start.shape
        overlap = self._candidates @ start.flatten(-2).flatten(0, -2).T.float()
        noise = torch.randn(overlap.shape, generator=self._generator, device=device)
        self.logits = (_FIRST_DEVIATION * (noise + prior * (overlap - 1))).requires_grad_()

    def mask(self, shares: Tensor) -> Tensor:
        return from_tiles((shares.T @ self._candidates).view(self._tiled), self._weight.shape)

    def likeliest(self) -> Tensor:
        return torch.zeros_like(self.logits).scatter_(0, self.logits.argmax(0, keepdim=True), 1)

    def sample(self, kappa: float, tau: float) -> Tensor:
        """The weight under a soft mask."""
        draws = torch.empty_like(self.logits).uniform_(1e-20, 1, generator=self._generator)
        gumbel = draws.log_().neg_().log_().neg_()
        soft = self.mask(((kappa * self.logits + gumbel) / tau).softmax(0))
        return torch.empty_like(self._weight).copy_(self._weight * soft)


def _tile(pattern: NM) -> tuple[int, int]:
    return pattern.m if pattern.transposable else 1, pattern.m


@functools.cache
def _candidates(pattern: NM) -> Tensor:
    """Every full mask of a group or a tile, one to a row."""
    height, width = _tile(pattern)
    lines = [
        [float(j in kept) for j in range(width)]
        for kept in itertools.combinations(range(width), pattern.n)
    ]
    masks = torch.tensor(list(itertools.product(lines, repeat=height)), device="cpu")
    return masks[(masks.sum(1) <= pattern.n).all(1)].flatten(1)

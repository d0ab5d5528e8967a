"""A layer as a method sees it. This is public, as `wb.methods.LayerView`."""

import functools
from typing import Any

import torch
from torch import Tensor

from workbench._errors import InputError
from workbench.patterns import Pattern
from workbench.sparsity.engine.sparse_param import SparseParam


class LayerView:
    """Every tensor is a copy of shape (..., outputs, reduction), whatever the kind of layer."""

    def __init__(self, layer: SparseParam) -> None:
        self._layer = layer
        self.name = layer.name
        self.step = layer.step
        """The number of optimizer steps taken."""
        self.total_steps = layer.context.timeline.total
        self.first = not layer.sparse
        """Whether the layer is dense, and so has no mask to go on from."""
        self.state: dict[str, Any] = layer.state
        """The method's own, for this layer. It is part of the Sparsifier's `state_dict`."""

    @property
    def weight(self) -> Tensor:
        """The dense weight. Without `straight_through`, a pruned weight is zero."""
        return self._layer.stack(self._layer.dense())

    @property
    def mask(self) -> Tensor:
        """The mask in force. All true while the layer is dense."""
        mask = self._layer.mask
        return self._layer.stack(torch.ones_like(mask) if self.first else mask.clone())

    @property
    def grad(self) -> Tensor | None:
        """The dense gradient of the step just taken, or None if there is none."""
        dense = self._layer.gradient.dense
        return None if dense is None else self._layer.layout(dense.clone())

    @property
    def pattern(self) -> Pattern:
        """The layer's pattern, at the sparsity that the schedule and the allocation give it now."""
        return self._layer.pattern

    @functools.cached_property
    def generator(self) -> torch.Generator:
        """On the CPU. It follows from the seed, the layer and the step, so every rank agrees."""
        return torch.Generator().manual_seed(self._layer.context.seed_for(self.name, self.step))

    def random(self) -> Tensor:
        """Uniform scores from `generator`."""
        draws = torch.rand(
            self._layer.shape, generator=self.generator, dtype=torch.float32, device="cpu"
        )
        return draws.to(self._layer.weight.device)

    def choose(self, scores: Tensor) -> Tensor:
        """The mask of the highest scores that `pattern` allows."""
        return self._layer.backend.choose(self._checked(scores), self.pattern, by_sign=True)

    def _checked(self, scores: Any) -> Tensor:
        shape = self._layer.shape
        if not isinstance(scores, Tensor) or scores.shape != shape:
            raise InputError(f"the score of {self.name} must be a {tuple(shape)} tensor.")
        scores = scores.detach().to(self._layer.weight.device)
        return scores if scores.is_floating_point() else scores.double()

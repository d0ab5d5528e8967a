"""Train a dense latent weight through its largest magnitudes, with the gradient passed straight on.

SR-STE adds decay * (pruned weights) to that gradient, which steadies the mask. Zhou et al. 2021.
"""

from dataclasses import dataclass
from typing import ClassVar

from workbench._errors import require_number
from workbench.sparsity.layer import Layer
from workbench.sparsity.methods.method import Method


@dataclass(frozen=True)
class STE(Method):
    name: ClassVar[str] = "ste"
    _straight_through: ClassVar[bool] = True

    def _before_step(self, layer: Layer, grad_scale: float) -> None:
        layer.restore()

    def _after_step(self, layer: Layer, refresh: bool) -> None:
        if refresh:
            layer.prune_by_magnitude()
        else:
            layer.apply_mask()


@dataclass(frozen=True)
class SRSTE(STE):
    """The decay joins the gradient once a step: after any clipping, and before the optimizer."""

    decay: float = 2e-4

    name: ClassVar[str] = "sr_ste"

    def __post_init__(self) -> None:
        require_number("decay", self.decay)

    def _before_step(self, layer: Layer, grad_scale: float) -> None:
        layer.restore(self.decay * grad_scale)

"""What the Sparsifier asks of a method. The underscored hooks are not public yet."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from workbench.sparsity.layer import Layer


@dataclass(frozen=True)
class Method:
    """A method holds its options and nothing else: all state lives in the Layer."""

    name: ClassVar[str]
    _prunes: ClassVar[bool] = True
    # Keep a dense latent weight and give it the whole gradient. Otherwise `.grad` is masked.
    _straight_through: ClassVar[bool] = False

    def _first_mask(self, layer: Layer) -> Tensor:
        """The mask with which the sparse phase begins."""
        return layer.best_mask()

    def _before_step(self, layer: Layer, grad_scale: float) -> None:
        """The gradient is complete, and still multiplied by `grad_scale`."""

    def _after_step(self, layer: Layer, refresh: bool) -> None:
        """Must leave the effective weight in the parameter."""
        layer.apply_mask()

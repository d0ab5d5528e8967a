"""Train a dense latent weight through its largest magnitudes, with the gradient passed straight on.

SR-STE adds decay * (pruned weights) to that gradient, which steadies the mask. Zhou et al. 2021.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from workbench.methods import (
    Backward,
    LayerView,
    Method,
    Score,
    Traits,
    replayable,
    require_number,
    require_type,
)


@dataclass(frozen=True, kw_only=True)
class STE(Method):
    """The straight-through estimator: the mask follows a dense latent weight as that trains.

    Args:
        mvue: Estimate the weight gradient, without bias, from a 2:4 output gradient.
        score: See `Score`. Until there is a gradient, one that needs it ranks by magnitude.

    Example:
        >>> method = wb.methods.STE(mvue=True)
    """

    mvue: bool = False
    score: str | Callable[..., Tensor] = "magnitude"

    name = "ste"
    straight_through = True

    def __post_init__(self) -> None:
        require_type("mvue", self.mvue, bool, "true or false")
        Score(self.score)

    def traits(self) -> Traits:
        return Traits(score=self.score, takes_pruning_func=True)

    def backward(self, layer: LayerView) -> Backward | None:
        return Backward(mvue=True) if self.mvue else None


@dataclass(frozen=True)
class SRSTE(STE):
    """STE whose pruned weights decay. It is the usual way to train N:M from scratch.

    Args:
        decay: This times the pruned weights joins the gradient once a step, after any clipping.
        mvue, score: As for `STE`.

    Example:
        >>> method = wb.methods.SRSTE(decay=6e-5)
    """

    decay: float = 2e-4

    name = "sr_ste"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("decay", self.decay)

    @replayable
    def before_step(self, layer: LayerView) -> None:
        layer.decay_pruned(self.decay)

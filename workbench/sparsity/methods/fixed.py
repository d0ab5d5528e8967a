"""Prune by a score, then hold the mask. Under a gradual schedule, prune what is left again.

Han et al. 2015; for N:M, Mishra et al. 2021; gradually, Zhu & Gupta 2017.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from workbench.methods import Layers, LayerView, Method, Score, Traits
from workbench.schedules import Cubic, Schedule


@dataclass(frozen=True)
class Magnitude(Method):
    """Prunes the lowest scores, and holds the mask.

    Args:
        score: See `Score`. A gradient is the calibration batches', or else the last step's.

    Example:
        >>> method = wb.methods.Magnitude(score=lambda weight: weight.square())
    """

    score: str | Callable[..., Tensor] = "magnitude"

    name = "magnitude"

    def __post_init__(self) -> None:
        Score(self.score)

    def traits(self) -> Traits:
        reads = Score(self.score).may_read_grad
        return Traits(score=self.score, fixed=True, reads_grad=reads, takes_pruning_func=True)

    def setup(self, layers: Layers) -> None:
        if Score(self.score).needs_grad and (layers.has_data or layers.timeline.share(0)):
            layers.require_data()

    def update_all(self, layers: Layers) -> Iterable[tuple[LayerView, Any]]:
        if Score(self.score).needs_grad and layers.has_data:
            layers.take_gradient()
        return super().update_all(layers)


@dataclass(frozen=True)
class Static(Method):
    """Holds a random mask.

    Example:
        >>> sparsifier = wb.sparsify(nn.Linear(8, 8), method=wb.methods.Static(), seed=1)
    """

    name = "static"

    def traits(self) -> Traits:
        return Traits(score="random", fixed=True)


@dataclass(frozen=True)
class GMP(Magnitude):
    """Gradual magnitude pruning, along a cubic ramp.

    Args:
        score: As for `Magnitude`.

    Example:
        >>> method = wb.methods.GMP(score="saliency")
    """

    name = "gmp"

    def default_schedule(self) -> Schedule:
        return Cubic()

"""Prune by a score, then hold the mask. Under a gradual schedule, prune what is left again.

Han et al. 2015; for N:M, Mishra et al. 2021; gradually, Zhu & Gupta 2017.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from workbench._errors import InputError
from workbench.sparsity import scores
from workbench.sparsity.engine import shards
from workbench.sparsity.engine.sparse_param import SparseParam
from workbench.sparsity.interface.layer_view import LayerView
from workbench.sparsity.interface.method import Chosen, Method
from workbench.sparsity.schedules import Constant, Cubic, Schedule


class Fixed(Method):
    """Weights that were zero before it pruned stay zero."""

    _moves = False

    def default_schedule(self) -> Schedule:
        return Constant()

    def scores(self, layer: LayerView) -> Tensor:
        return scores.demoted(self._rank(layer), alive(layer))

    def _rank(self, layer: LayerView) -> Tensor:
        return layer.weight.abs_()

    @property
    def _reads_gradient(self) -> bool:
        return False

    def _narrowed(self, layer: LayerView, mask: Tensor) -> Tensor:
        """The scores already rank pruned weights last, so one returns only to fill the pattern."""
        if layer.first or "allowed" not in layer.state:
            allowed = alive(layer)
            layer.state["allowed"] = None if allowed.all() else allowed
        return mask if layer.state["allowed"] is None else mask & layer.state["allowed"]


def alive(layer: LayerView) -> Tensor:
    """The weights that have not been pruned. A layer that starts as all zeros has to learn."""
    present = layer.weight.bool() if layer.first else layer.mask
    return present if present.any() or not layer.first else ~present


def set_gradients(
    layers: Sequence[SparseParam], take: Callable[[dict[SparseParam, Tensor]], list[Tensor]]
) -> None:
    """Has the scores see what `take` makes of the dense weights as their `grad`."""
    for layer, gradient in zip(
        layers, take({layer: layer.dense() for layer in layers}), strict=True
    ):
        layer.gradient.dense = gradient


def require_data(method: Method, layers: Sequence[SparseParam], loss: bool = True) -> None:
    layers[0].context.calibration.require(method.name, loss)
    require_whole(method, layers)


def require_whole(method: Method, layers: Sequence[SparseParam]) -> None:
    if any(shards.is_sharded(layer.parameter) for layer in layers):
        raise InputError(
            f"method {method.name!r} runs the model itself, which it cannot once that is sharded. "
            "Prune first and finalize; then shard, and hold the result with masks=."
        )


@dataclass(frozen=True)
class Magnitude(Fixed):
    """A `score` that reads the gradient gets the calibration batches', or else the last step's."""

    score: scores.Score = "magnitude"

    name = "magnitude"
    _takes_pruning_func = True

    def __post_init__(self) -> None:
        scores.check_score("score", self.score)

    def _rank(self, layer: LayerView) -> Tensor:
        if scores.lacks_gradient(layer, self.score):
            raise InputError(f"the score of {layer.name} needs a gradient, and this step had none.")
        return scores.evaluate(self.score, layer)

    @property
    def _reads_gradient(self) -> bool:
        return scores.may_read_gradient(self.score)

    def _check(self, layers: Sequence[SparseParam]) -> None:
        context = layers[0].context
        if scores.needs_gradient(self.score) and (
            context.calibration.given or context.timeline.share(0)
        ):
            require_data(self, layers)

    def _choose(self, layers: Sequence[SparseParam]) -> Chosen:
        calibration = layers[0].context.calibration
        if scores.needs_gradient(self.score) and calibration.given:
            set_gradients(layers, calibration.mean_gradient)
        return super()._choose(layers)


@dataclass(frozen=True)
class Static(Fixed):
    """A random mask."""

    name = "static"

    def _rank(self, layer: LayerView) -> Tensor:
        return layer.random()


@dataclass(frozen=True)
class GMP(Magnitude):
    """Magnitude pruning along a cubic ramp."""

    name = "gmp"

    def default_schedule(self) -> Schedule:
        return Cubic()

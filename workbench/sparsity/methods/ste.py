"""Train a dense latent weight through its largest magnitudes, with the gradient passed straight on.

SR-STE adds decay * (pruned weights) to that gradient, which steadies the mask. Zhou et al. 2021.
"""

from dataclasses import dataclass, field

from torch import Tensor

from workbench._errors import require_number, require_type
from workbench.nn.ops.backward import BackwardRule, seed_counter
from workbench.sparsity import scores
from workbench.sparsity.engine.sparse_param import SparseParam
from workbench.sparsity.interface.layer_view import LayerView
from workbench.sparsity.interface.method import Method


@dataclass(frozen=True)
class WithMVUE(Method):
    """With `mvue`, the weight gradient is an unbiased estimate from a 2:4 output gradient."""

    mvue: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        require_type("mvue", self.mvue, bool, "true or false")

    def _changes_backward(self, layer: SparseParam) -> bool:
        return self.mvue

    def _backward_rule(self, layer: SparseParam) -> BackwardRule | None:
        if not self.mvue:
            return None
        seed = layer.context.seed_for(f"mvue {layer.name}", layer.step)
        return BackwardRule(seed=seed_counter(seed, layer.parameter.device, layer.backward))


@dataclass(frozen=True, kw_only=True)
class STE(WithMVUE):
    score: scores.Score = "magnitude"

    name = "ste"
    straight_through = True
    _takes_pruning_func = True

    def __post_init__(self) -> None:
        super().__post_init__()
        scores.check_score("score", self.score)

    def scores(self, layer: LayerView) -> Tensor:
        """Until there is a gradient, a score that needs one ranks by magnitude."""
        missing = scores.lacks_gradient(layer, self.score)
        return scores.evaluate("magnitude" if missing else self.score, layer)

    @property
    def _reads_gradient(self) -> bool:
        return scores.may_read_gradient(self.score) or self._is_extended

    @property
    def _is_extended(self) -> bool:
        return type(self).update is not STE.update or type(self).scores is not STE.scores

    def _is_plain_magnitude(self, layer: SparseParam) -> bool:
        return self.score == "magnitude" and not self._is_extended


@dataclass(frozen=True)
class SRSTE(STE):
    """The decay joins the gradient once a step: after any clipping, and before the optimizer."""

    decay: float = 2e-4

    name = "sr_ste"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("decay", self.decay)

    def _before_step(self, layer: SparseParam, grad_scale: float) -> None:
        if layer.sparse:
            layer.expose(self.decay * grad_scale)

"""STE through a soft threshold, so that the effective weight is continuous in the latent one.

Each kept weight shrinks by the largest magnitude that its group prunes. One factor for the layer,
fitted by least squares at the start and then frozen, restores the scale. Hu et al. 2024.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from workbench.patterns import NM, FanIn, Pattern, Unstructured
from workbench.sparsity.engine.sparse_param import SparseParam, refresh_by_magnitude
from workbench.sparsity.methods.ste import STE


@dataclass(frozen=True)
class SSTE(STE):
    name = "s_ste"
    _takes_pruning_func = False

    def _objection(self, pattern: Pattern) -> str | None:
        if isinstance(pattern, Unstructured | FanIn) or (
            isinstance(pattern, NM) and not pattern.transposable
        ):
            return None
        return "each group to have one threshold: use N:M without the t, 'unstructured' or 'fan_in'"

    def _refresh_by_magnitude(self, layers: Sequence[SparseParam]) -> None:
        refresh_by_magnitude(layers, prune=False)

    def _effective(self, layer: SparseParam) -> Tensor:
        weight, mask = layer.stack(layer.weight), layer.stack(layer.mask)
        if "scale" not in layer.state:
            soft = layer.backend.soft_threshold(weight, mask, layer.target).double()
            if energy := float(soft.square().sum()):
                layer.state["scale"] = float((soft * weight).sum()) / energy
        scale = layer.state.get("scale", 1.0)
        return layer.unstack(layer.backend.soft_threshold(weight, mask, layer.target, scale), True)

"""STE through a soft threshold, so that the effective weight is continuous in the latent one.

Each kept weight shrinks by the largest magnitude that its group prunes. One factor for the layer,
fitted by least squares at the start and then frozen, restores the scale. Hu et al. 2024.
"""

from dataclasses import dataclass

from torch import Tensor

from workbench.methods import STE, LayerView, Traits, replayable
from workbench.patterns import NM, FanIn, Pattern, Unstructured


@dataclass(frozen=True)
class SSTE(STE):
    """S-STE: STE through a soft threshold.

    Args:
        mvue: As for `STE`. The paper has it on.
        score: As for `STE`.

    Example:
        >>> method = wb.methods.SSTE(mvue=True)
    """

    name = "s_ste"

    def traits(self) -> Traits:
        return Traits(score=self.score)

    def objection(self, pattern: Pattern) -> str | None:
        in_rows = isinstance(pattern, NM) and not pattern.transposable
        if in_rows or isinstance(pattern, Unstructured | FanIn):
            return None
        return "each group to have one threshold: use N:M without the t, 'unstructured' or 'fan_in'"

    @replayable
    def effective(self, layer: LayerView) -> Tensor:
        if "scale" not in layer.state:
            soft = layer.soft_threshold().double()
            if energy := float(soft.square().sum()):
                layer.state["scale"] = float((soft * layer.weight).sum()) / energy
        return layer.soft_threshold(layer.state.get("scale", 1.0))

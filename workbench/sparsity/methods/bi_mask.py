"""SR-STE with a second mask for the input gradient, so that both products are N:M.

The second mask prunes the masked weight again, along its outputs. Those are grouped in the best of
some random orders, to lose as few weights as can be. Zhang et al. 2023.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.methods import (
    SRSTE,
    Backward,
    Layers,
    LayerView,
    require_duration,
    require_int,
    tiles,
)
from workbench.patterns import NM, Pattern


@dataclass(frozen=True, kw_only=True)
class BiMask(SRSTE):
    """SR-STE whose input gradient is N:M too.

    Args:
        decay: As for `SRSTE`.
        mvue, score: As for `STE`.
        permute_every: How often random orders of the outputs challenge the present one.
        candidates: How many of them do.

    Example:
        >>> method = wb.methods.BiMask(permute_every=50)
    """

    permute_every: float = 100
    candidates: int = 100

    name = "bi_mask"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_duration("permute_every", self.permute_every)
        require_int("candidates", self.candidates, least=0)

    def objection(self, pattern: Pattern) -> str | None:
        needed = "an N:M pattern, to prune again along the outputs"
        return None if isinstance(pattern, NM) else needed

    def setup(self, layers: Layers) -> None:
        layers.timeline.steps("permute_every", self.permute_every)

    def backward(self, layer: LayerView) -> Backward:
        return Backward(prune_outputs=True, order=layer.state.get("order"), mvue=self.mvue)

    def after_update(self, layers: Layers, changed: bool) -> None:
        every = layers.timeline.steps("permute_every", self.permute_every)
        for layer in layers:
            due = every and (layer.step % every == 0 or "order" not in layer.state)
            pattern = layer.target
            if due and not layer.first and isinstance(pattern, NM) and not pattern.transposable:
                layer.state["order"] = self._best_order(layer, pattern)

    def _best_order(self, layer: LayerView, pattern: NM) -> Tensor:
        mask = layer.mask.contiguous().view(torch.uint8)
        outputs, counted = mask.shape[-2], torch.uint8 if pattern.m < 256 else None

        def survivors(order: Tensor) -> int:
            groups = tiles(mask.index_select(-2, order), pattern.m, mask.shape[-1], 0)
            return int(groups.sum(-2, dtype=counted).clamp_(max=pattern.n).sum())

        orders = [
            layer.state.get("order", torch.arange(outputs)),
            *(torch.randperm(outputs, generator=layer.generator) for _ in range(self.candidates)),
        ]
        return max((order.to(mask.device) for order in orders), key=survivors)

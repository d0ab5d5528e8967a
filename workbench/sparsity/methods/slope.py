"""SLoPe: a fixed random N:M mask, with the weight pruned again along its outputs for the input
gradient. A low-rank adapter may join for the last steps. Mozaffari et al. 2025.

The parameter always holds the effective weight, so with the adapter it holds W + L R, and is dense.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adam import adam

from workbench._errors import InputError, require_int
from workbench.nn.ops.backward import BackwardRule
from workbench.patterns import Pattern
from workbench.patterns._stack import from_rows, rows
from workbench.sparsity.engine.optimizers import group_of
from workbench.sparsity.engine.sparse_param import SparseParam
from workbench.sparsity.engine.timeline import check_duration, to_steps
from workbench.sparsity.interface.layer_view import LayerView
from workbench.sparsity.methods.bi_mask import has_second_mask, needs_nm, with_second_masks
from workbench.sparsity.methods.fixed import Static
from workbench.sparsity.methods.ste import WithMVUE


@dataclass(frozen=True)
class SLoPe(WithMVUE, Static):
    """With an `adapter_rank`, L and R train for the last `adapter_steps`: by Adam, at the layer's
    own learning rate, and with the exact input gradient."""

    adapter_rank: int = 0
    adapter_steps: float = 0.01

    name = "slope"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_int("adapter_rank", self.adapter_rank, least=0)
        check_duration("adapter_steps", self.adapter_steps)

    @property
    def _needs_optimizer(self) -> bool:
        return True

    def _objection(self, pattern: Pattern) -> str | None:
        return needs_nm(pattern)

    def _check(self, layers: Sequence[SparseParam]) -> None:
        timeline = layers[0].context.timeline
        if self.adapter_rank and (timeline.total is None or timeline.end is not None):
            raise InputError("the adapter closes the run: give total_steps, and no dense finish.")

    def _changes_backward(self, layer: SparseParam) -> bool:
        return self.mvue or has_second_mask(layer)

    def _backward_rules(self, layers: Sequence[SparseParam]) -> list[BackwardRule | None]:
        return with_second_masks(super()._backward_rules(layers), layers)

    def _wants_gradient(self, layer: SparseParam) -> bool:
        total = layer.context.timeline.total
        if not (self.adapter_rank and total and layer.sparse):
            return False
        return layer.step >= total - to_steps("adapter_steps", self.adapter_steps, total)

    def _after_step(self, layer: SparseParam) -> None:
        view = LayerView(layer)
        if not layer.sparse or (grad := view.grad) is None:
            return
        grad = rows(grad).float()
        if "adapter" not in layer.state:
            right = torch.randn(self.adapter_rank, grad.shape[1], generator=view.generator)
            factors = [grad.new_zeros(len(grad), self.adapter_rank), right.to(grad)]
            factors[1] /= math.sqrt(grad.shape[1])
            layer.state["adapter"] = factors
            layer.state["moments"] = [list(map(torch.zeros_like, factors)) for _ in range(2)]
            layer.state["steps"] = [grad.new_zeros(()) for _ in factors]
        left, right = factors = layer.state["adapter"]
        first, second = layer.state["moments"]
        adam(
            *(factors, [grad @ right.T, left.T @ grad], first, second, [], layer.state["steps"]),
            foreach=False,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=float(group_of(layer.optimizer(), layer.parameter)["lr"]),
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )

    def _effective(self, layer: SparseParam) -> Tensor | None:
        if "adapter" not in layer.state:
            return None
        low_rank = from_rows(torch.mm(*layer.state["adapter"]), layer.shape)
        return layer.weight.masked_fill_(~layer.mask, 0) + layer.unstack(low_rank)

    def _leaks(self, layer: SparseParam) -> str | None:
        return "its low-rank adapter is added in" if "adapter" in layer.state else None

"""NVIDIA's cuSPARSELt, through torch's operators. Needs no compiler, and masks in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from workbench._errors import BackendError
from workbench.backends import rules
from workbench.backends.cuda.tensor_cores import TensorCoreBackend
from workbench.native.cuda import cropped, padded, padded_bias
from workbench.native.gpu import Gpu

_WEIGHT_UNIT, _TOKEN_UNIT = 16, 8  # cuSPARSELt's, for 16-bit types


class CusparseltBackend(TensorCoreBackend):
    name = "cusparselt"

    @classmethod
    def load(cls, gpu: Gpu) -> "CusparseltBackend":
        if gpu.capability < (8, 0):
            raise BackendError(f"{gpu.name} has no sparse tensor cores, which came with sm_80.")
        if not gpu.has_cusparselt():
            raise BackendError(f"torch {torch.__version__} was built without cuSPARSELt.")
        return cls(gpu)

    def build_id(self) -> str:
        return f"cuSPARSELt {torch.backends.cusparselt.version()}, torch {torch.__version__}"

    def test_own_kernels(self) -> None:
        """Raises BackendError unless the products are exact. cuSPARSELt picks its own kernels."""
        self.self_test()

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, rule: str, kept: Tensor | None
    ) -> Tensor:
        effective = self.stock.effective(weight, rule, kept)
        if rule in rules.PRUNING:
            return self._product(x, effective, bias)
        # Averaged weights are often copied in through `.data`, unseen, for an evaluation.
        evaluating = kept is None and not self.gpu.capturing()
        return self._checked_product(x, weight, bias, evaluating or self.worth_waiting_for(weight))

    def input_gradient(self, dy: Tensor, weight: Tensor, rule: str, kept: Tensor) -> Tensor:
        if rule == rules.HELD:  # the transpose is not 2:4
            return self.stock.input_gradient(dy, weight, rule, kept)
        if rule in rules.PRUNING:
            return self._product(dy, self.stock.effective_again(weight, rule, kept).T, None)
        return self._checked_product(dy, weight.T, None, self.worth_waiting_for(weight))

    def _checked_product(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, wait: bool
    ) -> Tensor:
        """cuSPARSELt takes any matrix for a 2:4 one, and says nothing."""
        ready = padded(weight.to(x.dtype), _WEIGHT_UNIT, _WEIGHT_UNIT)
        overfull = _overfull_rows(ready)
        if wait and overfull.any():
            return self.stock.forward(x, weight, bias, rules.HELD, None)
        if not wait:  # torch cannot branch on the device, so a wrong row is at least made NaN
            bias = x.new_zeros(len(weight)) if bias is None else bias
            bias = bias.masked_fill(overfull[: len(weight)], torch.nan)
        return self._product(x, ready, bias, len(weight))

    def _product(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: int | None = None
    ) -> Tensor:
        return self._compressed(weight.to(x.dtype), rows or len(weight))(x, bias)

    def packed_once(self, weight: Tensor) -> Callable[[Tensor, Tensor | None], Tensor]:
        if _overfull_rows(padded(weight, _WEIGHT_UNIT, _WEIGHT_UNIT)).any():
            return lambda x, bias: self.stock.forward(x, weight, bias, rules.HELD, None)
        return self._compressed(weight, len(weight))

    def _compressed(self, weight: Tensor, rows: int) -> Callable[[Tensor, Tensor | None], Tensor]:
        # torch checks no strides here: the weight must be contiguous, and x.T a plain transpose.
        with self.gpu.selected():
            compressed = torch._cslt_compress(padded(weight, _WEIGHT_UNIT, _WEIGHT_UNIT))

        def product(x: Tensor, bias: Tensor | None) -> Tensor:
            ready, bias = padded(x, _TOKEN_UNIT, _WEIGHT_UNIT), padded_bias(bias, _WEIGHT_UNIT)
            with self.gpu.selected():
                y = torch._cslt_sparse_mm(compressed, ready.T, bias=bias, transpose_result=True)
            return cropped(y, len(x), rows)

        return product


def _overfull_rows(weight: Tensor) -> Tensor:
    return (weight != 0).view(len(weight), -1, 4).sum(-1, dtype=torch.uint8).amax(-1) > 2

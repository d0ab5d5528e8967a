"""NVIDIA's cuSPARSELt, through torch's operators. Needs no compiler, and masks in plain torch.

torch builds cuSPARSELt's plan inside `_cslt_sparse_mm` and destroys it before it returns, so the
plan cannot be cached from here. That host time is paid at every eager call, and `auto` times eager
calls. A replayed CUDA graph does not pay it.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from workbench._errors import BackendError
from workbench._internals.torch import cusparselt_compress, cusparselt_product
from workbench.backends import rules
from workbench.backends.cuda import reuse
from workbench.backends.cuda.checks import check_drawn_gradient
from workbench.backends.cuda.products import Product
from workbench.backends.cuda.tensor_cores import TensorCoreBackend
from workbench.backends.mvue import estimate_rows, hashed_draws
from workbench.native.cuda import cropped, padded, padded_bias
from workbench.native.gpu import Gpu

_WEIGHT_UNIT, _TOKEN_UNIT = 16, 8  # cuSPARSELt's, for 16-bit types
_this_thread = threading.local()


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
        check_drawn_gradient(self)

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, rule: str, kept: Tensor | None
    ) -> Tensor:
        effective = self.stock.effective(weight, rule, kept)
        if rule in rules.PRUNING:
            return self._compressed(effective.to(x.dtype))(x, bias)
        trusted = not self.worth_waiting_for(weight)
        return self._reused(weight, x.dtype, trusted, kept is not None)(x, bias)

    def input_gradient(self, dy: Tensor, weight: Tensor, rule: str, kept: Tensor) -> Tensor:
        if rule == rules.HELD:  # the transpose is not 2:4
            return self.stock.input_gradient(dy, weight, rule, kept)
        if rule in rules.PRUNING:
            effective = self.stock.effective_again(weight, rule, kept)
            return self._compressed(effective.T.to(dy.dtype))(dy, None)
        return self._reused(weight.T, dy.dtype, not self.worth_waiting_for(weight), True)(dy, None)

    def _reused(self, matrix: Tensor, dtype: torch.dtype, trusted: bool, training: bool) -> Product:
        how = dtype, trusted, training
        return reuse.once(self.gpu, matrix, (self.name, *how), lambda: self.prepared(matrix, *how))

    def prepared(
        self, matrix: Tensor, dtype: torch.dtype, trusted: bool, training: bool
    ) -> Product:
        """cuSPARSELt takes any matrix for a 2:4 one, and says nothing."""
        ready, rows = padded(matrix.to(dtype), _WEIGHT_UNIT, _WEIGHT_UNIT), len(matrix)
        overfull = _overfull_rows(ready)[:rows]
        # Averaged weights are often copied in through `.data`, unseen, for an evaluation.
        if not (trusted and training) and not self.gpu.capturing():
            if overfull.any():
                return lambda x, bias: self.stock.forward(x, matrix, bias, rules.HELD, None)
            return self._compressed(ready, rows)
        product = self._compressed(ready, rows)
        # torch cannot branch on the device, so a wrong row is at least made NaN.
        return lambda x, bias: product(x, _nan_where(overfull, bias, dtype))

    def drawn_gradient(self, dy: Tensor, x: Tensor, seed: Tensor, first_feature: int) -> Tensor:
        """Compression wants the estimate's transpose in memory. x and the result need none."""
        estimate = estimate_rows(dy, hashed_draws(dy, seed, first_feature))
        ready = padded(estimate.T, _WEIGHT_UNIT, _WEIGHT_UNIT)
        # Only an overflow makes a third non-zero, and GradScaler must see it.
        bias = _nan_where(_overfull_rows(ready), None, x.dtype)
        dense = padded(x, _WEIGHT_UNIT, _TOKEN_UNIT)
        with self._handle():
            y = cusparselt_product(cusparselt_compress(ready), dense, bias=bias)
        return cropped(y, dy.shape[1], x.shape[1])

    def _compressed(self, weight: Tensor, rows: int | None = None) -> Product:
        # torch checks no strides here: the weight must be contiguous, and x.T a plain transpose.
        with self._handle():
            compressed = cusparselt_compress(padded(weight, _WEIGHT_UNIT, _WEIGHT_UNIT))
        kept_rows = rows or len(weight)

        def product(x: Tensor, bias: Tensor | None) -> Tensor:
            ready, bias = padded(x, _TOKEN_UNIT, _WEIGHT_UNIT), padded_bias(bias, _WEIGHT_UNIT)
            with self._handle():
                y = cusparselt_product(compressed, ready.T, bias=bias, transpose_result=True)
            return cropped(y, len(x), kept_rows)

        return product

    @contextlib.contextmanager
    def _handle(self) -> Iterator[None]:
        """torch makes one handle a thread, which cuSPARSELt ties to the GPU that is current."""
        first = vars(_this_thread).setdefault("device", self.gpu.device)
        if first != self.gpu.device:
            raise BackendError(
                f"torch's cuSPARSELt serves one GPU in each thread, and this one has used {first}, "
                f"so it cannot use {self.gpu.device}. Start a process for each GPU, or use cutlass."
            )
        with self.gpu.selected():
            yield


def _nan_where(rows: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    bias = torch.zeros_like(rows, dtype=dtype) if bias is None else bias
    return bias.masked_fill(rows, torch.nan)


def _overfull_rows(weight: Tensor) -> Tensor:
    return (weight != 0).view(len(weight), -1, 4).sum(-1, dtype=torch.uint8).amax(-1) > 2

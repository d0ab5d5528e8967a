"""Our prune-and-pack kernel, and CUTLASS's sparse GEMMs."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from workbench.backends import rules
from workbench.backends.cuda import checks, reuse
from workbench.backends.cuda.products import Product, new_kept
from workbench.backends.cuda.tensor_cores import TensorCoreBackend
from workbench.backends.cuda.tuning import TileTuner
from workbench.native import cuda, cuda_build
from workbench.native.gpu import Gpu
from workbench.patterns import NM, Pattern

Check = Literal["on the host", "on the device"] | None
_PACKING = {rules.BY_MAGNITUDE: cuda.BY_MAGNITUDE, rules.BY_SIGN: cuda.BY_SIGN}


class CutlassBackend(TensorCoreBackend):
    name = "cutlass"

    def __init__(self, kernels: cuda.CudaKernels, tiles: Sequence[int]) -> None:
        super().__init__(kernels.gpu)
        self.kernels = kernels
        self._tuner = TileTuner(kernels, tiles)

    @classmethod
    def load(cls, gpu: Gpu) -> "CutlassBackend":
        kernels = cuda.CudaKernels(cuda_build.build(cuda_build.architecture(gpu.capability)), gpu)
        return cls(kernels, kernels.tiles())

    def build_id(self) -> str:
        return self.kernels.path.name

    def test_own_kernels(self) -> None:
        """Raises BackendError unless every kernel that can be chosen gives exact results."""
        # With one tile shape to choose from, nothing is timed.
        forced = [type(self)(self.kernels, [tile]) for tile in self.kernels.tiles()]
        for backend in forced:
            backend.self_test()
        checks.check_cutlass(forced[0])

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, rule: str, kept: Tensor | None
    ) -> Tensor:
        wanted = kept if kept is not None and kept.numel() else None
        if rule in rules.PRUNING or not reuse.covers(self.gpu, weight):
            packed = self.kernels.pack(weight, _PACKING.get(rule, cuda.NON_ZEROS), x.dtype, wanted)
        else:
            packed, transposed = self._reused(weight, rule, x.dtype)
            if wanted is not None:  # a compiled graph owns it, and may put it to other uses later
                wanted.copy_(transposed)
        return self.product(x, packed, weight, bias, self._check(weight, rule))

    def input_gradient(self, dy: Tensor, weight: Tensor, rule: str, kept: Tensor) -> Tensor:
        if rule == rules.HELD:  # the transpose is not 2:4
            return self.stock.input_gradient(dy, weight, rule, kept)
        if not kept.numel():
            kept = self._reused(weight, rule, dy.dtype)[1]
        return self.product(dy, kept, weight.T, None, self._check(weight, rule))

    def _reused(self, weight: Tensor, rule: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """W and W^T, packed under a held mask."""

        def pack() -> tuple[Tensor, Tensor]:
            transposed = new_kept(weight, rule)
            wanted = None if rule == rules.HELD else transposed
            return self.kernels.pack(weight, cuda.NON_ZEROS, dtype, wanted), transposed

        return reuse.once(self.gpu, weight, (self.name, rule, dtype), pack)

    def prepared(
        self, matrix: Tensor, dtype: torch.dtype, trusted: bool, training: bool
    ) -> Product:
        packed = self.kernels.pack(matrix, cuda.NON_ZEROS, dtype)
        if trusted or self.gpu.capturing():
            return lambda x, bias: self.product(x, packed, matrix, bias, "on the device")
        if cuda.overfull_flags(packed, *matrix.shape).any():
            return lambda x, bias: self.stock.forward(x, matrix, bias, rules.HELD, None)
        return lambda x, bias: self.product(x, packed, matrix, bias)

    def drawn_gradient(self, dy: Tensor, x: Tensor, seed: Tensor, first_feature: int) -> Tensor:
        packed = self.kernels.pack_estimate(dy, seed.to(dy.device, torch.int64), first_feature)
        return self.kernels.gradient(packed, dy.shape[1], x)

    def estimate(self, dy: Tensor, draws: Tensor) -> Tensor:
        return self.kernels.mvue(dy, draws)

    def _check(self, weight: Tensor, rule: str) -> Check:
        """Ask of the weight itself: inside an operator, a view does not share its version."""
        if rule in rules.PRUNING:
            return None
        return "on the host" if self.worth_waiting_for(weight) else "on the device"

    def product(
        self, x: Tensor, packed: Tensor, weight: Tensor, bias: Tensor | None, check: Check = None
    ) -> Tensor:
        """`check` says where to deal with a `packed` that could not hold all of `weight`."""
        tokens, (rows, columns) = len(x), weight.shape
        if check == "on the host" and cuda.overfull_flags(packed, rows, columns).any():
            return self.stock.forward(x, weight, bias, rules.HELD, None)
        x = cuda.padded(x, self.kernels.token_unit, cuda.BLOCK, gaps=True)
        bias = cuda.padded_bias(bias, cuda.BLOCK)
        y = x.new_empty(len(x), cuda.round_up(rows, cuda.BLOCK))
        self.kernels.gemm(self._tuner.best(packed, x, bias, y), packed, x, bias, y)
        if check == "on the device":
            self.kernels.repair(packed, weight, x, bias, y)
        return cuda.cropped(y, tokens, rows)

    def choose(self, weight: Tensor, pattern: Pattern, by_sign: bool = False) -> Tensor:
        if not self._has_rule_for(weight, pattern, by_sign):
            return super().choose(weight, pattern, by_sign)
        mask = weight.new_empty(weight.shape, dtype=torch.bool)
        self.kernels.select(weight, pattern == rules.PRUNED_TO, by_sign, mask=mask)
        return mask

    def pruned(self, weight: Tensor, pattern: Pattern, by_sign: bool = False) -> Tensor:
        if not self._has_rule_for(weight, pattern, by_sign):
            return super().pruned(weight, pattern, by_sign)
        pruned = weight.new_empty(weight.shape)
        self.kernels.select(weight, pattern == rules.PRUNED_TO, by_sign, pruned=pruned)
        return pruned

    def _has_rule_for(self, weight: Tensor, pattern: Pattern, by_sign: bool) -> bool:
        known = pattern == rules.PRUNED_TO or (pattern == NM(2, 4) and not by_sign)
        return known and weight.ndim == 2 and weight.numel() > 0 and not self.objection(weight)

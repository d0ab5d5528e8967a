"""Our prune-and-pack kernel, and CUTLASS's sparse GEMMs."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from workbench.backends import rules
from workbench.backends.cuda.tensor_cores import ELEMENTS, TensorCoreBackend
from workbench.backends.cuda.tuning import TileTuner
from workbench.backends.masked import MASKED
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
        tiles = kernels.tiles()
        for tile in tiles:
            cls(kernels, [tile]).self_test()
        backend = cls(kernels, tiles)
        backend._test_masks()
        backend._test_estimate()
        return backend

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, rule: str, kept: Tensor | None
    ) -> Tensor:
        transposed = None if rule == rules.HELD else kept
        packed = self.kernels.pack(weight, _PACKING.get(rule, cuda.NON_ZEROS), x.dtype, transposed)
        return self.product(x, packed, weight, bias, self._check(weight, rule))

    def input_gradient(self, dy: Tensor, weight: Tensor, rule: str, kept: Tensor) -> Tensor:
        if rule == rules.HELD:  # the transpose is not 2:4
            return self.stock.input_gradient(dy, weight, rule, kept)
        return self.product(dy, kept, weight.T, None, self._check(weight, rule))

    def packed_once(self, weight: Tensor) -> Callable[[Tensor, Tensor | None], Tensor]:
        packed = self.kernels.pack(weight, cuda.NON_ZEROS, weight.dtype)
        if cuda.overfull_flags(packed, *weight.shape).any():
            return lambda x, bias: self.stock.forward(x, weight, bias, rules.HELD, None)
        return lambda x, bias: self.product(x, packed, weight, bias)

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
        if not self._selects(weight, pattern, by_sign):
            return super().choose(weight, pattern, by_sign)
        mask = weight.new_empty(weight.shape, dtype=torch.bool)
        self.kernels.select(weight, pattern == rules.PRUNED_TO, by_sign, mask=mask)
        return mask

    def pruned(self, weight: Tensor, pattern: Pattern, by_sign: bool = False) -> Tensor:
        if not self._selects(weight, pattern, by_sign):
            return super().pruned(weight, pattern, by_sign)
        pruned = weight.new_empty(weight.shape)
        self.kernels.select(weight, pattern == rules.PRUNED_TO, by_sign, pruned=pruned)
        return pruned

    def prune_(self, weight: Tensor, pattern: Pattern, mask: Tensor, copy: Tensor | None) -> None:
        if not self._selects(weight, pattern, by_sign=False):
            return super().prune_(weight, pattern, mask, copy)
        self.kernels.select(weight, pattern == rules.PRUNED_TO, mask=mask, pruned=weight, copy=copy)

    def restore_(
        self,
        weight: Tensor,
        latent: Tensor,
        mask: Tensor,
        grad: Tensor | None = None,
        decay: float = 0.0,
    ) -> None:
        numbers = [weight, latent] if grad is None else [weight, latent, grad]
        flat = all(map(functools.partial(_is_flat_like, weight), [*numbers, mask]))
        if flat and all(t.dtype == weight.dtype for t in numbers) and not self.objection(weight):
            self.kernels.restore(weight, latent, mask, grad, decay)
        else:
            super().restore_(weight, latent, mask, grad, decay)

    def _selects(self, weight: Tensor, pattern: Pattern, by_sign: bool) -> bool:
        known = pattern == rules.PRUNED_TO or (pattern == NM(2, 4) and not by_sign)
        return known and weight.ndim == 2 and weight.numel() > 0 and not self.objection(weight)

    def _test_masks(self) -> None:
        """The kernels of the optimizer's hooks, against plain torch on the CPU."""
        generator = torch.Generator().manual_seed(0)
        start = torch.randint(-9, 10, (2, 134, 264), generator=generator, device="cpu")
        for dtype, pattern in itertools.product(
            (*ELEMENTS, torch.float32), (NM(2, 4), rules.PRUNED_TO)
        ):
            results = []
            for backend, device in ((self, self.gpu.device), (MASKED, "cpu")):
                weight, grad = start.to(device, dtype)
                mask, latent = torch.empty_like(weight, dtype=torch.bool), torch.empty_like(weight)
                backend.prune_(weight, pattern, mask, latent)
                pruned = weight.clone()
                backend.restore_(weight, latent, mask, grad, 0.5)
                results.append(torch.stack([mask.to(dtype), pruned, weight, grad]))
            self.require_equal(results[0], results[1], f"{pattern} masks, {dtype}")

    def _test_estimate(self) -> None:
        generator = torch.Generator().manual_seed(0)
        dy = torch.randint(-9, 10, (134, 261), generator=generator, device="cpu")
        draws = torch.rand(34, 261, generator=generator, dtype=torch.float32, device="cpu")
        for dtype in ELEMENTS:
            ours = self.estimate(dy.to(self.gpu.device, dtype), draws.to(self.gpu.device))
            self.require_equal(ours, super().estimate(dy.to(dtype), draws), f"MVUE, {dtype}")


def _is_flat_like(weight: Tensor, tensor: Tensor) -> bool:
    same = tensor.shape == weight.shape and tensor.device == weight.device and not tensor.is_sparse
    whole_vectors = tensor.numel() > 0 and tensor.numel() % cuda.VECTOR == 0
    return same and whole_vectors and tensor.is_contiguous() and cuda.is_aligned(tensor)

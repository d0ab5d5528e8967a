"""What the back ends that multiply on tensor cores have in common."""

import itertools
import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from workbench._errors import BackendError
from workbench._internals.torch import version
from workbench.backends import rules
from workbench.backends.cuda.products import Product, Stock, new_kept
from workbench.backends.masked import MASKED
from workbench.backends.mvue import estimate_rows
from workbench.backends.operands import integers
from workbench.backends.triton.step import StepBackend
from workbench.native import machine
from workbench.native.gpu import Gpu
from workbench.patterns import NM, Pattern

ELEMENTS = (torch.bfloat16, torch.float16)
_WIDEST_TILE = 256  # of a GEMM's output, either way

# For a storage, its tensors' version when it was last known to hold only its mask.
_vouched = WeakIdKeyDictionary()


def vouch(tensor: Tensor) -> None:
    if not tensor.is_inference():
        _vouched[tensor.untyped_storage()] = version(tensor)


def expect_vouching(tensor: Tensor) -> None:
    """Notes that optimizer steps will vouch for `tensor`, though none has yet."""
    _vouched.setdefault(tensor.untyped_storage(), None)


def is_tended(tensor: Tensor) -> bool:
    """Whether its products will go without a wait for the GPU once training is under way. Not so
    for a weight that was pruned with no optimizer, or that `fully_shard` gathers for each call."""
    return tensor.untyped_storage() in _vouched


class GpuBackend(StepBackend):
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.stock = Stock(self)

    def objection(self, weight: Tensor) -> str | None:
        if weight.device != self.gpu.device:
            return f"the weight is on {weight.device}"
        if weight.dtype not in (*ELEMENTS, torch.float32):
            return f"no kernel for {weight.dtype}"
        return None

    def require_equal(self, result: Tensor, expected: Tensor, part: str) -> None:
        if not torch.equal(result.float(), expected.to(result.device, torch.float32)):
            raise BackendError(f"it failed its self-test on {self.gpu.name} ({part}).")


class TensorCoreBackend(GpuBackend, ABC):
    """For 2:4. A weight is of x's dtype, or fp32. No tensor is empty."""

    @abstractmethod
    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, rule: str, kept: Tensor | None
    ) -> Tensor:
        """In training, it fills `kept`, from `new_kept`, with what `input_gradient` needs."""

    @abstractmethod
    def input_gradient(self, dy: Tensor, weight: Tensor, rule: str, kept: Tensor) -> Tensor:
        """Under a held mask `kept` may be empty, and it then turns to the weight again."""

    @abstractmethod
    def prepared(
        self, matrix: Tensor, dtype: torch.dtype, trusted: bool, training: bool
    ) -> Product:
        """The product by a 2:4 matrix of any strides. Unless it is `trusted`, this may wait."""

    @abstractmethod
    def drawn_gradient(self, dy: Tensor, x: Tensor, seed: Tensor, first_feature: int) -> Tensor:
        """dy^T x, of MVUE's estimate of dy. Its features are the layer's from `first_feature`."""

    def packed_once(self, weight: Tensor) -> Product:
        """The product by a weight that will not change. It waits to check that it is 2:4."""
        return self.prepared(weight, weight.dtype, trusted=False, training=False)

    def estimate(self, dy: Tensor, draws: Tensor) -> Tensor:
        return estimate_rows(dy, draws)

    def misfit(self, pattern: Pattern) -> str | None:
        return None if rules.held(pattern) else f"tensor cores need 2:4, which {pattern} is not"

    def vouch(self, weight: Tensor) -> None:
        vouch(weight)

    def worth_waiting_for(self, weight: Tensor) -> bool:
        """Whether to wait for the GPU to say if `weight` is 2:4, and take the stock path if not.

        Writes through `.data` leave the version as it is, so a back end still checks on the device.
        """
        storage = weight.untyped_storage()
        known = not weight.is_inference() and _vouched.get(storage) == version(weight)
        return not known and not self.gpu.capturing()

    def self_test(self) -> None:
        """Small integers, whose sums are exact in 16 bits, against dense products."""
        self._test_layouts()
        self._test_many_tiles()

    def _test_layouts(self) -> None:
        """The sizes are ragged and span several tiles, so that a wrong layout cannot pass."""
        operands = integers(2, (270, 390), (139, 390), (139, 270), (270,))
        weight, x, dy, bias = (operand.double() for operand in operands)
        pruned = MASKED.pruned(weight, rules.PRUNED_TO)
        expected = {"forward": x @ pruned.T + bias, "input gradient": dy @ pruned}
        sources = {rules.BY_MAGNITUDE: weight.float(), rules.HELD_BOTH_WAYS: pruned}
        for dtype, rule in itertools.product(ELEMENTS, sources):
            x16, dy16, bias16 = (t.to(self.gpu.device, dtype) for t in (x, dy, bias))
            source = sources[rule].to(self.gpu.device, dtype if rule not in rules.PRUNING else None)
            kept = new_kept(source, rule)
            y = self.forward(x16, source, bias16, rule, kept)
            results = y, self.input_gradient(dy16, source, rule, kept)
            for (part, wanted), result in zip(expected.items(), results, strict=True):
                self.require_equal(result, wanted, f"{part}, {dtype}")

    def _test_many_tiles(self) -> None:
        """A persistent kernel takes its pipeline round again only once a multiprocessor has had a
        third tile, since two may be under way at once. Here there is no bias."""
        device = self.gpu.device
        whole = _WIDEST_TILE * math.isqrt(2 * machine.processors(device))
        weight, x = integers(1, (whole + 14, 390), (whole + 11, 390))
        weight, x = MASKED.pruned(weight, NM(2, 4)).to(device), x.to(device)
        expected = x @ weight.T  # which is exact in TF32 too
        for dtype in ELEMENTS:
            y = self.forward(x.to(dtype), weight.to(dtype), None, rules.HELD, None)
            self.require_equal(y, expected, f"many tiles, {dtype}")


Products = TensorCoreBackend | Stock

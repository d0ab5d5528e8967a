"""The self-tests of the kernels around the 2:4 products, against plain torch on the CPU."""

import itertools
import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from workbench.backends import rules
from workbench.backends.cuda.tensor_cores import ELEMENTS, TensorCoreBackend
from workbench.backends.masked import MASKED
from workbench.backends.mvue import estimate_rows, hashed_draws
from workbench.native import cuda, machine
from workbench.patterns import NM

if TYPE_CHECKING:
    from workbench.backends.cuda.cutlass import Check, CutlassBackend

_SHAPE = 134, 261  # ragged, and several blocks each way
_SOURCES = [(source, dtype) for dtype in ELEMENTS for source in (dtype, torch.float32)]


def check_cutlass(backend: "CutlassBackend") -> None:
    for check in (_select, _prune_and_pack, _held_mask, _repair, _estimate, check_drawn_gradient):
        check(backend)


def _integers(rows: int, columns: int, most: int) -> Tensor:
    """With ties, and zeros of both signs."""
    generator = torch.Generator().manual_seed(rows)
    sizes, signs = (
        torch.randint(end, (rows, columns), generator=generator, dtype=torch.float32, device="cpu")
        for end in (most + 1, 2)
    )
    return sizes * (1 - 2 * signs)


def _select(backend: "CutlassBackend") -> None:
    start = _integers(*_SHAPE, 9)
    kinds = (NM(2, 4), False), (rules.PRUNED_TO, False), (rules.PRUNED_TO, True)
    for dtype, kind in itertools.product((*ELEMENTS, torch.float32), kinds):
        weight, part = start.to(backend.gpu.device, dtype), f"{kind[0]} masks, {dtype}"
        backend.require_equal(backend.choose(weight, *kind), MASKED.choose(start, *kind), part)
        backend.require_equal(backend.pruned(weight, *kind), MASKED.pruned(start, *kind), part)


def _both_products(
    backend: "CutlassBackend", weight: Tensor, rule: int, meant: Tensor, mend: bool, part: str
) -> None:
    """Packs W and W^T from each kind of source, and expects the products by `meant`."""
    device = backend.gpu.device
    for source, dtype in _SOURCES:
        own = weight.to(device, source)
        across = own.new_empty(cuda.packed_bytes(*own.shape), dtype=torch.uint8)
        packed = backend.kernels.pack(own, rule, dtype, across)
        for operand, matrix, dense in ((packed, own, meant), (across, own.T, meant.T)):
            x, bias = _integers(19, dense.shape[1], 1), _integers(1, len(dense), 2)[0]
            check: Check = "on the device" if mend else None
            y = backend.product(x.to(device, dtype), operand, matrix, bias.to(device, dtype), check)
            backend.require_equal(y, x @ dense.T + bias, f"{part}, {source} to {dtype}")
            flagged = cuda.overfull_flags(operand, *own.shape).any()
            backend.require_equal(flagged, torch.tensor(mend, device="cpu"), f"flags of {part}")


def _prune_and_pack(backend: "CutlassBackend") -> None:
    weight = _integers(*_SHAPE, 2)
    for rule in (cuda.BY_MAGNITUDE, cuda.BY_SIGN):
        pruned = MASKED.pruned(weight, rules.PRUNED_TO, rule == cuda.BY_SIGN)
        _both_products(backend, weight, rule, pruned, False, "pruning while packing")


def _held_mask(backend: "CutlassBackend") -> None:
    weight = _integers(*_SHAPE, 2)
    weight *= MASKED.choose(weight, rules.PRUNED_TO)  # which leaves -0.0 where it prunes a negative
    _both_products(backend, weight, cuda.NON_ZEROS, weight, False, "a held mask")
    by_columns, x = weight.T.contiguous().T, _integers(19, weight.shape[1], 1)
    for source, dtype in _SOURCES:
        product = backend.prepared(by_columns.to(backend.gpu.device, source), dtype, True, True)
        y = product(x.to(backend.gpu.device, dtype), None)
        backend.require_equal(y, x @ weight.T, f"a weight by columns, {source} to {dtype}")


def _repair(backend: "CutlassBackend") -> None:
    weight = MASKED.pruned(_integers(*_SHAPE, 2), rules.PRUNED_TO)
    weight[128:132, 252:256] = 1
    _both_products(backend, weight, cuda.NON_ZEROS, weight, True, "a write outside the mask")


def _estimate(backend: "CutlassBackend") -> None:
    dy, generator = _integers(*_SHAPE, 9), torch.Generator().manual_seed(0)
    draws = torch.rand(34, dy.shape[1], generator=generator, dtype=torch.float32, device="cpu")
    for dtype in ELEMENTS:
        ours = backend.estimate(dy.to(backend.gpu.device, dtype), draws.to(backend.gpu.device))
        backend.require_equal(ours, estimate_rows(dy.to(dtype), draws), f"MVUE, {dtype}")


def check_drawn_gradient(backend: TensorCoreBackend) -> None:
    """The first size has more steps along the tokens than a pipeline has stages. The second has
    over two tiles for each multiprocessor. Estimates of -1, 0 and 1 keep every sum exact."""
    device, seed = backend.gpu.device, torch.tensor(2**32 + 5, device="cpu")
    side = 256 * math.isqrt(machine.processors(device)) + 14
    for tokens, rows, columns in ((773, *_SHAPE), (139, side, side + 248)):
        dy, x = _integers(tokens, rows, 1), _integers(tokens + 1, columns, 1)[1:]
        estimate = estimate_rows(dy, hashed_draws(dy, seed, 3))
        expected = estimate.to(device).T @ x.to(device)  # which is exact in TF32 too
        for dtype in ELEMENTS:
            operands = dy.to(device, dtype), x.to(device, dtype), seed.to(device)
            ours = backend.drawn_gradient(*operands, 3)
            backend.require_equal(ours, expected.to(dtype), f"MVUE's weight gradient, {dtype}")

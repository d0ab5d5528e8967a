"""The work around an optimizer step, for every GPU back end: one Triton kernel for each pass."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.backends.mask_counts import MaskCounts, Totals, count_groups
from workbench.backends.masked import MaskedBackend, Pruning
from workbench.backends.triton.step_trials import require_plain_results
from workbench.native import gpu
from workbench.patterns import NM, Pattern

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_WIDEST_GROUP = 64
_MOST_WEIGHTS = 2**31 - 2**16  # a kernel numbers its tiles in 32 bits
# Entries for each program of 128 threads. The second gives every thread one 4x4 tile.
_SPAN, _TILED_SPAN = 1024, 2048
# One vector for each thread. With two, a mask's bytes would reach it through shared memory.
_FLAT_BYTES = 128 * 16
_CENSUS_TILE = 16, 128


class StepBackend(MaskedBackend):
    """Gives the bits that plain torch would. It is plain torch until its loader sets `fused`, and
    for patterns and tensors that have no kernel."""

    fused = False

    def choose(self, weight: Tensor, pattern: Pattern, by_sign: bool = False) -> Tensor:
        if not (self._selects(pattern) and self._takes(weight)):
            return super().choose(weight, pattern, by_sign)
        weight = weight if _is_dense(weight) and _matrices(weight) else weight.contiguous()
        mask = torch.empty_like(weight, dtype=torch.bool)
        _select(Pruning(weight, mask), pattern, by_sign)
        return mask

    def choose_each(self, weights: Iterable[Tensor], pattern: Pattern) -> Iterator[Tensor]:
        if self._selects(pattern):
            return (self.choose(weight, pattern) for weight in weights)
        return super().choose_each(weights, pattern)

    def prune_(self, layers: Sequence[Pruning], pattern: Pattern) -> None:
        rest = []
        for layer in layers:
            if self._selects(pattern) and self._flat(*layer) and _matrices(layer.weight):
                _select(layer, pattern, by_sign=False)
            else:
                rest.append(layer)
        super().prune_(rest, pattern)

    def apply_mask_(
        self, values: Tensor, mask: Tensor, copy: Tensor | None = None, out: Tensor | None = None
    ) -> None:
        if not self._flat(values, mask, copy, out):
            return super().apply_mask_(values, mask, copy, out)
        from workbench.backends.triton.step_latent import apply_mask

        programs, *spans = _spans(values)
        launch(apply_mask, programs, values, mask, copy, values if out is None else out, *spans)

    def soft_threshold(
        self, weight: Tensor, mask: Tensor, pattern: Pattern, scale: float = 1.0
    ) -> Tensor:
        in_rows = isinstance(pattern, NM) and self._selects(NM(pattern.n, pattern.m))
        if not (in_rows and self._flat(weight, mask) and (geometry := _matrices(weight))):
            return super().soft_threshold(weight, mask, pattern, scale)
        from workbench.backends.triton.step_select import soft_threshold

        soft = torch.empty_like(weight)
        programs, *groups = _in_rows(weight, pattern)
        launch(soft_threshold, programs, weight, mask, soft, float(scale), *geometry, *groups)
        return soft

    def restore_(
        self,
        weight: Tensor,
        latent: Tensor,
        mask: Tensor,
        grad: Tensor | None = None,
        decay: float = 0.0,
        in_latent: bool = False,
    ) -> None:
        if not self._flat(weight, latent, mask, grad):
            return super().restore_(weight, latent, mask, grad, decay, in_latent)
        _restore(weight, latent, mask, None, grad, float(decay), in_latent=in_latent)

    def restore_written_(
        self, weight: Tensor, latent: Tensor, written: Tensor, in_latent: bool = False
    ) -> None:
        if not self._flat(weight, latent, written):
            return super().restore_written_(weight, latent, written, in_latent)
        _restore(weight, latent, None, written, None, 0.0, in_latent=in_latent)

    def mask_counts(
        self, weight: Tensor, latent: Tensor | None, masks: Sequence[Tensor], width: int
    ) -> MaskCounts:
        if not self._takes(weight):
            return super().mask_counts(weight, latent, masks, width)
        from workbench.backends.triton.step_counts import mask_counts

        *matrices, rows, columns = weight.shape
        groups, positions = math.prod(matrices[:1]), math.prod(matrices[1:])
        height, breadth = _CENSUS_TILE
        programs = groups * positions * -(-rows // height) * -(-columns // breadth)
        totals = weight.new_empty(programs, len(Totals._fields), dtype=torch.float32)
        live = [weight.new_zeros(groups * size, dtype=torch.bool) for size in (rows, columns)]
        inputs: list[Any] = [t if t is None else t.contiguous() for t in (weight, latent, *masks)]
        launch(
            mask_counts, programs, *inputs, totals, *live, positions, rows, columns, *_CENSUS_TILE
        )
        return MaskCounts(
            Totals(*totals.double().sum(0).tolist()), count_groups(masks[0], width), *live
        )

    def _selects(self, pattern: Pattern) -> bool:
        if not (self.fused and type(pattern) is NM):
            return False
        return pattern._is_greedy_2to4 if pattern.transposable else pattern.m <= _WIDEST_GROUP

    def _takes(self, weight: Tensor) -> bool:
        plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.layout == torch.strided
        if not (self.fused and plain and weight.device.type == gpu.DEVICE_TYPE):
            return False
        return weight.dtype in DTYPES and 0 < weight.numel() < _MOST_WEIGHTS

    def _flat(self, first: Tensor, *others: Tensor | None) -> bool:
        """Whether one offset finds the same entry in each, and no offset is left out."""
        if not (self._takes(first) and _is_dense(first)):
            return False
        layout = first.shape, _strides(first), first.device
        return all(
            t is None
            or (
                t.layout == torch.strided
                and t.dtype in (first.dtype, torch.bool, torch.uint8)
                and (t.shape, _strides(t), t.device) == layout
            )
            for t in others
        )


def self_test(device: torch.device) -> None:
    backend = StepBackend()
    backend.fused = True
    for dtype in DTYPES:
        require_plain_results(backend, device, dtype)


def launch(kernel: Any, programs: int, first: Tensor, *arguments: object) -> None:
    """On the device of `first`. A fused multiply-add would round otherwise than the CPU does."""
    rest = [
        a.view(torch.uint8) if isinstance(a, Tensor) and a.dtype == torch.bool else a
        for a in arguments
    ]
    with torch.cuda.device_of(first):
        kernel[(programs,)](first, *rest, enable_fp_fusion=False)


def _select(layer: Pruning, pattern: Any, by_sign: bool) -> None:
    from workbench.backends.triton.step_select import select_in_rows, select_in_tiles

    geometry = _matrices(layer.weight)
    assert geometry is not None
    if pattern.transposable:
        (matrices, rows, columns), tiles = geometry[0], _TILED_SPAN // 16
        programs = -(-matrices * -(-rows // 4) * -(-columns // 4) // tiles)
        launch(select_in_tiles, programs, *layer, *geometry, by_sign, tiles)
    else:
        programs, m, lanes, tiles = _in_rows(layer.weight, pattern)
        launch(select_in_rows, programs, *layer, *geometry, pattern.n, m, lanes, by_sign, tiles)


def _in_rows(stack: Tensor, pattern: Any) -> tuple[int, int, int, int]:
    """The number of programs, M, M rounded up to a power of two, and the groups of a program."""
    lanes = 1 << (pattern.m - 1).bit_length()
    groups, tiles = stack.shape[:-1].numel() * -(-stack.shape[-1] // pattern.m), _SPAN // lanes
    return -(-groups // tiles), pattern.m, lanes, tiles


def _restore(weight: Tensor, *arguments: object, in_latent: bool) -> None:
    from workbench.backends.triton.step_latent import restore

    programs, *spans = _spans(weight)
    launch(restore, programs, weight, *arguments, in_latent, *spans)


def _spans(flat: Tensor) -> tuple[int, int, int]:
    """The number of programs, the entries in all, and those of a program."""
    span = _FLAT_BYTES // flat.element_size()
    return -(-flat.numel() // span), flat.numel(), span


def _matrices(stack: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The sizes and strides of (matrices, rows, columns), if one stride leads through them all."""
    shape, strides = stack.shape, stack.stride()
    count, step = 1, 0
    for size, stride in zip(shape[-3::-1], strides[-3::-1], strict=True):
        if size > 1 and count > 1 and stride != count * step:
            return None
        count, step = count * size, stride if count == 1 < size else step
    return (count, *shape[-2:]), (step, *strides[-2:])


def _strides(tensor: Tensor) -> list[int]:
    """Those that matter."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.permute(tensor.dim_order()).is_contiguous()

"""kernels/cuda/api.h, on tensors. Callers pass non-empty tensors of matching shapes."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from workbench._errors import BackendError
from workbench.native.binding import bind
from workbench.native.gpu import Gpu

BLOCK = 128  # a packed operand is padded to multiples of this on both sides
VECTOR, ALIGNMENT = 8, 16  # what one access takes: numbers, and the bytes that it must start on
NON_ZEROS, BY_MAGNITUDE, BY_SIGN = range(3)

_TYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}


def round_up(size: int, unit: int) -> int:
    return (size + unit - 1) // unit * unit


def packed_bytes(rows: int, columns: int) -> int:
    """Values, metadata and flags: see kernels/cuda/packed.h. The same for the transpose."""
    return _blocks(rows, columns) * (BLOCK * BLOCK // 8 * 9 + 1)


def overfull_flags(packed: Tensor, rows: int, columns: int) -> Tensor:
    return packed[-_blocks(rows, columns) :]


def _blocks(rows: int, columns: int) -> int:
    return round_up(rows, BLOCK) * round_up(columns, BLOCK) // BLOCK**2


def padded(matrix: Tensor, row_unit: int, column_unit: int, gaps: bool = False) -> Tensor:
    """`matrix`, or a copy with zeros added, whose sizes are multiples of the units and whose rows
    are aligned. It is contiguous unless `gaps` may lie between rows."""
    rows, columns = matrix.shape
    shape = round_up(rows, row_unit), round_up(columns, column_unit)
    down, across = matrix.stride()
    rows_fit = down == columns or (gaps and down > columns and down % VECTOR == 0)
    if shape == (rows, columns) and across == 1 and rows_fit and is_aligned(matrix):
        return matrix
    copy = matrix.new_empty(shape) if shape == (rows, columns) else matrix.new_zeros(shape)
    copy[:rows, :columns] = matrix
    return copy


def padded_bias(bias: Tensor | None, unit: int) -> Tensor | None:
    return None if bias is None else padded(bias[None], 1, unit)[0]


def cropped(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Undoes `padded`. Never a view, which autograd would not let a caller change in place."""
    if matrix.shape == (rows, columns):
        return matrix
    return matrix[:rows, :columns].clone(memory_format=torch.contiguous_format)


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % ALIGNMENT == 0


class CudaKernels:
    def __init__(self, library: Path, gpu: Gpu) -> None:
        self._library, self.path, self.gpu = bind(library, "cuda"), library, gpu
        hopper = gpu.capability >= (9, 0)
        self.token_unit, self.gradient_token_unit = (1, 1) if hopper else (VECTOR, BLOCK)

    def _call(self, name: str, *arguments: Tensor | float | None) -> None:
        """Each function also takes the device and the stream."""
        plain = [a.data_ptr() if isinstance(a, Tensor) else a for a in arguments]
        with self.gpu.selected():
            error = getattr(self._library, name)(*plain, self.gpu.index, self.gpu.stream())
        if error:
            raise BackendError(f"{name} failed on {self.gpu.name}: {error.decode()}.")

    def tiles(self) -> list[int]:
        """The GEMM's tile shapes that fit this GPU."""
        bits = ctypes.c_int()
        self._call("wb_tiles", ctypes.addressof(bits))
        return [tile for tile in range(bits.value.bit_length()) if bits.value >> tile & 1]

    def pack(
        self, weight: Tensor, rule: int, dtype: torch.dtype, transposed: Tensor | None = None
    ) -> Tensor:
        """Returns the packed weight, and writes its transpose to `transposed` if that is given."""
        packed = weight.new_empty(packed_bytes(*weight.shape), dtype=torch.uint8)
        outputs: tuple[Tensor | None, Tensor | None] = packed, transposed
        if rule == NON_ZEROS and weight.stride(0) == 1 != weight.stride(1):
            # It is read as it lies. The other rules would then break their ties another way.
            weight, outputs = weight.T, (transposed, packed)
        rows, columns = weight.shape
        weight = padded(weight, 1, VECTOR, gaps=True)
        source = weight, _TYPES[weight.dtype], rows, columns, weight.stride(0)
        self._call("wb_pack", *source, rule, _TYPES[dtype], *outputs)
        return packed

    def select(
        self,
        weight: Tensor,
        transposable: bool,
        by_sign: bool = False,
        *,
        mask: Tensor | None = None,
        pruned: Tensor | None = None,
    ) -> None:
        """Any strides. An output that the kernel cannot write directly goes by way of a copy."""
        rows, columns = weight.shape
        source = padded(weight, 1, VECTOR)
        outputs = mask, pruned
        drafts = [None if out is None else padded(out, 1, VECTOR) for out in outputs]
        shape = _TYPES[weight.dtype], rows, columns, source.shape[1]
        self._call("wb_select", source, *shape, transposable, by_sign, *drafts)
        for out, draft in zip(outputs, drafts, strict=True):
            if out is not None and draft is not None and draft is not out:
                out.copy_(draft[:, :columns])

    def mvue(self, dy: Tensor, draws: Tensor) -> Tensor:
        """dy: (tokens, features), with any strides. `draws` has a row for every 4 tokens."""
        source, draws = padded(dy, 4, VECTOR), padded(draws, 1, VECTOR)
        estimate = torch.empty_like(source)
        self._call("wb_mvue", source, draws, estimate, _TYPES[dy.dtype], *draws.shape)
        return cropped(estimate, *dy.shape)

    def pack_estimate(self, dy: Tensor, seed: Tensor, first_feature: int = 0) -> Tensor:
        """The transpose of MVUE's estimate of dy, packed. `seed` is an int64 on dy's device."""
        tokens, features = dy.shape
        dy = padded(dy, 1, VECTOR, gaps=True)
        packed = dy.new_empty(packed_bytes(features, tokens), dtype=torch.uint8)
        source = dy, _TYPES[dy.dtype], tokens, features, dy.stride(0)
        self._call("wb_pack_estimate", *source, seed, first_feature, packed)
        return packed

    def gradient(self, packed: Tensor, rows: int, x: Tensor) -> Tensor:
        """The product of a packed (rows, tokens) matrix and x: (tokens, features)."""
        ready = padded(x, self.gradient_token_unit, VECTOR, gaps=True)
        y = x.new_empty(round_up(rows, BLOCK), ready.shape[1])
        dense = ready, *ready.shape, ready.stride(0)
        self._call("wb_gradient", _TYPES[x.dtype], packed, len(y), *dense, y)
        return cropped(y, rows, x.shape[1])

    # Below, x, bias and y are already padded. x: (tokens, columns); y: (tokens, rows).

    def gemm(self, tile: int, packed: Tensor, x: Tensor, bias: Tensor | None, y: Tensor) -> None:
        operand = _TYPES[x.dtype], packed, y.shape[1], x.shape[1]
        self._call("wb_gemm", tile, *operand, x, len(x), x.stride(0), bias, y)

    def repair(
        self, packed: Tensor, weight: Tensor, x: Tensor, bias: Tensor | None, y: Tensor
    ) -> None:
        source = _TYPES[weight.dtype], *weight.shape, *weight.stride()
        self._call(
            "wb_repair", _TYPES[x.dtype], packed, weight, *source, x, len(x), x.stride(0), bias, y
        )

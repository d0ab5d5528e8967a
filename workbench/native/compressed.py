"""The compressed products of kernels/cpu/api.h, on tensors whose indices have been checked."""

import ctypes
from collections.abc import Mapping

import torch
from torch import Tensor

from workbench.native.memory import reuse_freed_memory


class CompressedKernels:
    def __init__(self, library: ctypes.CDLL, types: Mapping[torch.dtype, int]) -> None:
        self._library, self._types = library, types

    def product(
        self,
        x: Tensor,
        offsets: Tensor,
        indices: Tensor,
        values: Tensor,
        bias: Tensor | None,
        quarters: Tensor | None = None,
    ) -> Tensor:
        x, values, bias = x.contiguous(), _wide(values), None if bias is None else _wide(bias)
        (tokens, columns), rows = x.shape, offsets.shape[0] - 1
        y, operand = x.new_empty(tokens, rows), (x.data_ptr(), self._types[x.dtype])
        matrix = rows, columns, offsets.data_ptr(), indices.data_ptr(), values.data_ptr()
        into = _address(bias), y.data_ptr(), torch.get_num_threads()
        if tokens == 1:
            own = None if quarters is None or not quarters.numel() else quarters.data_ptr()
            _check(self._library.wb_compressed_vector_product(*operand, *matrix, own, *into))
        else:
            _check(self._library.wb_compressed_product(*operand, tokens, *matrix, *into))
        return y

    def quarters(self, offsets: Tensor, indices: Tensor, columns: int) -> Tensor:
        """Two-bit indices for one token's product. Empty unless the matrix is exactly 2:4."""
        shape = len(offsets) - 1, columns
        if 2 * int(offsets[-1]) == shape[0] * columns:
            own = offsets.new_empty(self._library.wb_compressed_quarters_words(*shape))
            if self._library.wb_compressed_quarters(
                *shape, *map(_address, (offsets, indices, own))
            ):
                return own
        return offsets.new_empty(0)

    def transpose(
        self, offsets: Tensor, indices: Tensor, columns: int, index_bytes: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Its offsets and indices, and each of its entries' places."""
        kept = int(offsets[-1])
        turned = offsets.new_empty(columns + 1), indices.new_empty(kept, index_bytes)
        places = offsets.new_empty(kept)
        tensors = offsets, indices, *turned, places
        self._library.wb_compressed_transpose(len(offsets) - 1, columns, *map(_address, tensors))
        return *turned, places

    def gradients(
        self,
        dy: Tensor,
        x: Tensor | None,
        offsets: Tensor,
        indices: Tensor,
        places: Tensor | None,
        values: Tensor,
        columns: int,
        of_input: bool,
        of_bias: bool,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Those of x, of the values if x is given, and of the bias. The last two are in fp32.

        For x's gradient, the offsets, indices and places are the transpose's. Without it, the first
        two are the matrix's own.
        """
        reuse_freed_memory()
        dy, x, values = dy.contiguous(), None if x is None else x.contiguous(), _wide(values)
        tokens, rows = dy.shape
        made = (
            dy.new_empty(tokens, columns) if of_input else None,
            None if x is None else torch.empty_like(values),
            values.new_empty(rows) if of_bias else None,
        )
        operands = dy.data_ptr(), _address(x), self._types[dy.dtype], tokens, rows, columns
        matrix = *map(_address, (offsets, indices, places, values)), values.numel()
        into = *map(_address, made), torch.get_num_threads()
        _check(self._library.wb_compressed_gradients(*operands, *matrix, *into))
        return made

    def places_above(
        self, scores: Tensor, least: float, without: Tensor, by_magnitude: bool
    ) -> Tensor:
        without, marks = without.contiguous(), without.new_empty(-(-len(scores) // 64))
        test = scores.data_ptr(), len(scores), least, by_magnitude
        count = self._library.wb_mark_above(
            *test, without.data_ptr(), len(without), marks.data_ptr(), torch.get_num_threads()
        )
        places = without.new_empty(count)
        self._library.wb_list_marks(marks.data_ptr(), len(marks), places.data_ptr())
        return places

    def find(self, wanted: Tensor, among: Tensor) -> tuple[Tensor, Tensor]:
        wanted, among = wanted.contiguous(), among.contiguous()
        places, found = (torch.empty_like(wanted, dtype=own) for own in (torch.int32, torch.bool))
        lists = wanted.data_ptr(), len(wanted), among.data_ptr(), len(among)
        self._library.wb_find(*lists, places.data_ptr(), found.data_ptr(), torch.get_num_threads())
        return places, found


def _wide(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dtype == torch.float32 else tensor.float()).contiguous()


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _check(status: int) -> None:
    if status:
        raise MemoryError(
            "the CPU kernel of a CompressedLinear could not allocate its scratch space"
        )

"""Where a compressed matrix has its entries, in the layout of kernels/cpu/compressed.h.

Elsewhere a mask is also a list of `positions`: row * in_features + column, ascending, in int64.
"""

import weakref
import zlib
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from workbench._errors import InputError
from workbench._internals.torch import version

MOST = 2**31 - 1  # entries, rows or columns
_MOST_NARROW = 2**16


def index_bytes(columns: int) -> int:
    return 2 if columns <= _MOST_NARROW else 4


class Structure(NamedTuple):
    """The indices are bytes, since neither gloo nor NCCL can send 16-bit integers. Those past
    `offsets[-1]` are spare: a layer whose mask loses a few entries need not change its shapes."""

    offsets: Tensor  # (rows + 1,), int32
    indices: Tensor  # (room, 2 or 4), uint8
    columns: int

    @classmethod
    def of(cls, positions: Tensor, shape: tuple[int, int], room: int | None = None) -> Self:
        rows, columns = shape
        starts = torch.arange(rows + 1, device=positions.device) * columns
        listed = positions.new_zeros(len(positions) if room is None else room, dtype=torch.int32)
        listed[: len(positions)] = positions % columns
        offsets = torch.searchsorted(positions, starts, out_int32=True)
        return cls(offsets, as_bytes(listed, columns), columns)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.offsets) - 1, self.columns

    @property
    def kept(self) -> int:
        return int(self.offsets[-1])

    def stored(self) -> Tensor:
        """A view of the indices as integers."""
        narrow = torch.int16 if self.columns <= _MOST_NARROW // 2 else torch.uint16
        return self.indices.view(-1).view(narrow if self.indices.shape[1] == 2 else torch.int32)

    def entry_columns(self) -> Tensor:
        return self.stored()[: self.kept].to(torch.int32)

    def entry_rows(self) -> Tensor:
        return torch.repeat_interleave(self.offsets.diff(), output_size=self.kept)

    def positions(self) -> Tensor:
        return self.entry_columns().long().add_(self.entry_rows(), alpha=self.columns)


def as_bytes(indices: Tensor, columns: int) -> Tensor:
    width = index_bytes(columns)
    narrowed = indices.to(torch.int16 if width == 2 else torch.int32).contiguous()
    return narrowed.view(torch.uint8).view(-1, width)


def check(offsets: Tensor, indices: Tensor, columns: int) -> None:
    """Both are vectors of integers, of any type."""
    for name, tensor in {"offsets": offsets, "columns": indices}.items():
        whole = not (
            tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool
        )
        if not whole or tensor.ndim != 1:
            raise InputError(f"its {name} must be a vector of integers.")
    offsets = offsets.long()
    if offsets[0] != 0 or offsets.min() < 0 or offsets.max() > len(indices):
        raise InputError(
            f"its offsets are out of range: they run from 0 to {len(indices)} at most."
        )
    if (offsets.diff() < 0).any():
        raise InputError("its offsets are out of order.")
    signed = torch.int32 if indices.itemsize < 4 else torch.int64
    used = indices[: int(offsets[-1])].to(indices.dtype if indices.dtype.is_signed else signed)
    if not len(used):
        return
    if odd := [own for own in map(int, used.aminmax()) if not 0 <= own < columns]:
        raise InputError(f"it has the column {odd[0]}, which is out of range for {columns} inputs.")
    backward = torch.zeros(len(used) + 1, dtype=torch.bool, device=used.device)
    torch.le(used[1:], used[:-1], out=backward[1:-1])
    if backward.index_fill_(0, offsets.to(used.device), False).any():
        at = int(backward.nonzero()[0])
        row = int(torch.searchsorted(offsets, at, right=True)) - 1
        fault = "repeated" if used[at] == used[at - 1] else "out of order"
        raise InputError(f"in row {row}, the column {int(used[at])} is {fault}.")


@dataclass
class Derived:
    """What is worked out once for each mask."""

    stamp: tuple[int, ...]
    checksum: int
    transpose: tuple[Structure, Tensor] | None = None  # with each entry's place among the values
    quarters: Tensor | None = None  # see CompressedKernels
    fingerprint: list[int | bytes] | None = None


_derived = weakref.WeakKeyDictionary[UntypedStorage, dict[int, Derived]]()


def checked(structure: Structure) -> Derived:
    """No kernel may read a structure that has not passed through here since it was written."""
    offsets, indices, columns = structure
    versions = (0, 0) if indices.is_inference() else (version(offsets), version(indices))
    stamp = offsets.data_ptr(), len(offsets), len(indices), columns, *versions
    known = _derived.setdefault(indices.untyped_storage(), {})
    if (own := known.get(indices.data_ptr())) and own.stamp == stamp:
        return own
    # DDP writes every buffer again before each step, with what it held.
    checksum = zlib.crc32(
        indices.cpu().numpy().ravel().data, zlib.crc32(offsets.cpu().numpy().data)
    )
    if not own or (own.stamp[:4], own.checksum) != (stamp[:4], checksum):
        try:
            check(offsets, structure.stored(), columns)
        except InputError as error:
            raise InputError(
                f"the indices of a CompressedLinear are damaged: {error} Something has written to "
                "its buffers `offsets` and `columns`, as AveragedModel does with use_buffers=True."
            ) from None
        own = known[indices.data_ptr()] = Derived(stamp, checksum)
    own.stamp = stamp
    return own


def rechecked(structure: Structure) -> Derived:
    """On a CPU, this also notices a write that raises no version, such as one through `.data`."""
    own = checked(structure)
    if not structure.indices.is_cpu:
        return own
    now: list[int | bytes] = []  # several times faster to make than the checksum
    for part in structure.offsets.numpy().view(np.uint8), structure.indices.numpy().ravel():
        now += int(part[: len(part) // 8 * 8].view(np.uint64).sum()), part[-8:].tobytes()
    if own.fingerprint not in (None, now):
        forget(structure)
        own = checked(structure)
    own.fingerprint = now
    return own


def forget(structure: Structure) -> None:
    _derived.pop(structure.indices.untyped_storage(), None)

"""What a packed file holds, and how that maps to its tensors and manifest. See docs/formats.md."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from workbench._errors import InputError, about
from workbench.packing import container
from workbench.packing.sparse import Sparse

_SECTIONS = ("sparse", "tied", "dtypes", "structure")


@dataclass
class Contents:
    """All but `structure` is by `state_dict` key."""

    tensors: dict[str, Tensor | Sparse] = field(default_factory=dict)
    tied: dict[str, str] = field(default_factory=dict)  # the key in `tensors` that it shares
    dtypes: dict[str, str] = field(default_factory=dict)  # of those that are stored as bytes
    structure: dict[str, Any] = field(default_factory=dict)  # of a shrunk model

    def write(self, path: Path) -> None:
        stored: dict[str, Tensor] = {}
        sparse = {}
        for key, own in self.tensors.items():
            if isinstance(own, Sparse):
                sparse[key] = {"shape": own.shape, "axis": own.axis}
                parts = {"values": own.values, "index": own.index, "signs": own.signs}
                stored |= {f"{key}.{name}": t for name, t in parts.items() if t is not None}
            else:
                stored[key] = own
        sections = zip(_SECTIONS, (sparse, self.tied, self.dtypes, self.structure), strict=True)
        container.write(path, stored, {name: section for name, section in sections if section})

    @classmethod
    def read(cls, path: Path) -> Self:
        """Checks that the file agrees with itself, but unpacks nothing."""
        stored, manifest = container.read(path)
        with about("the file is damaged"):
            for name, section in manifest.items():
                if name not in _SECTIONS or not isinstance(section, dict):
                    raise InputError(f"its manifest has no place for this {name!r}.")
            sparse, tied, dtypes, structure = (manifest.get(name, {}) for name in _SECTIONS)
            packed = {key: _take_sparse(stored, key, entry) for key, entry in sparse.items()}
            if twice := sorted(stored.keys() & packed | tied.keys() & {*stored, *packed}):
                raise InputError(f"it holds {twice[0]} twice.")
            tensors: dict[str, Tensor | Sparse] = {**stored, **packed}
            _check_references(tensors, tied, dtypes)
        return cls(tensors, tied, dtypes, structure)


def stored_dtype(stored: Tensor | Sparse) -> torch.dtype:
    return (stored.values if isinstance(stored, Sparse) else stored).dtype


def _take_sparse(stored: dict[str, Tensor], key: str, entry: Any) -> Sparse:
    if not (isinstance(entry, dict) and entry.keys() == {"shape", "axis"}):
        raise InputError(f"the entry of {key} must give a shape and an axis.")
    shape, axis = entry["shape"], entry["axis"]
    if not (isinstance(shape, list) and all(type(size) is int and size > 0 for size in shape)):
        raise InputError(f"the shape of {key} is not a list of sizes.")
    if not (type(axis) is int and 0 <= axis < len(shape)):
        raise InputError(f"the axis of {key} is out of range for its {len(shape)} dimensions.")
    values, index, signs = (stored.pop(f"{key}.{n}", None) for n in ("values", "index", "signs"))
    if values is None or index is None:
        raise InputError(f"{key} lacks its {'values' if values is None else 'index'}.")
    return Sparse(tuple(shape), axis, values, index, signs)


def _check_references(
    tensors: Mapping[str, Tensor | Sparse], tied: Mapping[str, Any], dtypes: Mapping[str, Any]
) -> None:
    for key, owner in tied.items():
        if not (isinstance(owner, str) and owner in tensors):
            raise InputError(f"{key} is tied to {owner!r}, which it does not hold.")
    for key, name in dtypes.items():
        own = tensors.get(key)
        if own is None or stored_dtype(own) != torch.uint8 or not own.shape:
            raise InputError(f"{key} is said to be stored as bytes, and is not.")
        if not isinstance(name, str):
            raise InputError(f"the dtype of {key} is not a name.")

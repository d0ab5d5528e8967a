"""The safetensors file around a packed model: its version, its checksum, and why it won't open."""

import json
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from workbench._errors import InputError
from workbench._files import write_atomically
from workbench.packing.dtypes import STORED, as_bytes

FORMAT = 1
# One key only: safetensors writes several in any order, and equal models should hash alike.
_KEY = "packed"
_COMPACT = (",", ":")
_LENGTH_BYTES = 8  # a safetensors file opens with the length of its JSON header


def write(path: Path, tensors: dict[str, Tensor], fields: Mapping[str, Any]) -> None:
    """tensors: contiguous, on the CPU, and sharing no memory."""
    fields = json.loads(json.dumps({"format": FORMAT, **fields}))  # as the reader will see them
    text = json.dumps({**fields, "crc32": _checksum(tensors, fields)}, separators=_COMPACT)
    try:
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder. Give the path of a file.")
        write_atomically(path, safetensors.torch.save(tensors, {_KEY: text}))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from None


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """What `write` was given. Anyone can write a checksum, so this is still not to be trusted."""
    try:
        _require_whole(path)
        with safetensors.safe_open(path, "pt") as file:
            fields = _fields(file.metadata() or {})
            tensors = {name: _tensor(file, name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise InputError(f"{error.strerror or error}.") from None
    except safetensors.SafetensorError as error:
        raise InputError(f"the file is damaged, and safetensors refuses it ({error}).") from None
    if fields.pop("crc32", None) != _checksum(tensors, fields):
        raise InputError("the file is damaged: its checksum does not match its contents.")
    del fields["format"]
    return tensors, fields


def _checksum(tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(fields, separators=_COMPACT, sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(as_bytes(tensors[name].flatten()).numpy().ravel().data, checksum)
    return checksum


def _require_whole(path: Path) -> None:
    """Tells a truncated file from one of another kind, which safetensors' own errors do not."""
    if path.exists() and not path.is_file():
        raise InputError("it is not a file.")
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if file.peek(1)[:1] not in (b"{", b""):
            raise InputError("it is not a safetensors file, and so not one from wb.save_packed.")
        if size < _LENGTH_BYTES + length:
            raise InputError(f"the file is truncated: it ends in its header, after {size} bytes.")
        header = _json_object(file.read(length), "header")
    if size < (whole := _LENGTH_BYTES + length + max(map(_end_of, header.values()), default=0)):
        raise InputError(f"the file is truncated: it has {size} of its {whole} bytes.")


def _end_of(entry: Any) -> int:
    """Where a tensor's data ends. A malformed entry is left for safetensors to refuse."""
    match entry:
        case {"data_offsets": [_, int(end)]} if end <= sys.maxsize:
            return end
    return 0


def _fields(metadata: Mapping[str, str]) -> dict[str, Any]:
    if _KEY not in metadata:
        raise InputError(
            "it is a safetensors file, but not one from wb.save_packed. "
            "Read it with safetensors.torch.load_file."
        )
    fields = _json_object(metadata[_KEY], "manifest")
    found = fields.get("format")
    if type(found) is not int or found < 1:
        raise InputError(f"the file is damaged: its format version is {found!r}.")
    if found > FORMAT:
        raise InputError(
            f"it has the newer format version {found}, and this version reads format {FORMAT}. "
            "Upgrade sparse-workbench."
        )
    return fields


def _json_object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except (ValueError, RecursionError):
        pass
    raise InputError(f"the file is damaged: its {what} is not a JSON object.")


def _tensor(file: Any, name: str) -> Tensor:
    if (dtype := file.get_slice(name).get_dtype()) not in STORED:
        raise InputError(
            f"the file is damaged: format {FORMAT} has no {dtype}, the type of {name}."
        )
    try:
        return file.get_tensor(name)
    except (RuntimeError, TypeError, ValueError, OverflowError):  # empty, yet with a huge axis
        raise InputError(f"the file is damaged: {name} has an impossible shape.") from None

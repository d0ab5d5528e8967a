"""model.safetensors. The format has no checksum, so the summary holds one."""

import zlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from workbench._files import crc32, write_atomically
from workbench.packing.dtypes import as_bytes
from workbench.tracking import checkpoints

NAME, CHECKSUM = "model.safetensors", "weights_crc32"


def write(run: Path, state: Mapping[str, Tensor]) -> int:
    """Returns the checksum."""
    # safetensors refuses tensors that share their memory, as tied ones do, and we keep every key.
    users = Counter(own.untyped_storage().data_ptr() for own in state.values())
    tensors = {
        key: own.to("cpu", copy=users[own.untyped_storage().data_ptr()] > 1).contiguous()
        for key, own in state.items()
    }
    # One key only: safetensors writes several in any order, and equal runs should hash alike.
    content = safetensors.torch.save(tensors, {"format": "pt"})
    write_atomically(run / NAME, content)
    return zlib.crc32(content)


def damage(run: Path, summary: Mapping[str, Any]) -> str | None:
    """A run that is older than the checksum is compared with its last checkpoint, if it has it."""
    file = run / NAME
    try:
        if CHECKSUM in summary:
            whole = crc32(file) == summary[CHECKSUM]
        else:
            whole = _agrees(safetensors.torch.load_file(file), run, summary["step"])
    except (OSError, safetensors.SafetensorError) as error:
        return f"{file} cannot be read ({error})"
    return None if whole else f"{file} is not as it was written"


def _agrees(weights: Mapping[str, Tensor], run: Path, step: int) -> bool:
    try:
        saved = checkpoints.read(run, step)["model"]
    except checkpoints.Damaged:  # or deleted
        return True
    return weights.keys() == saved.keys() and all(
        torch.equal(as_bytes(own), as_bytes(saved[key])) for key, own in weights.items()
    )

"""A mask snapshot: a safetensors file of bits, eight to a byte, with the shapes in its metadata."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
import torch
from torch import Tensor

from workbench._errors import InputError
from workbench._files import write_atomically

FORMAT = 1


def write_snapshot(path: Path, masks: Mapping[str, Tensor]) -> None:
    bits = {name: np.packbits(mask.cpu().numpy(), axis=None) for name, mask in masks.items()}
    shapes = {name: list(mask.shape) for name, mask in masks.items()}
    metadata = {"masks": json.dumps({"format": FORMAT, "shapes": shapes})}
    write_atomically(path, safetensors.numpy.save(bits, metadata))


def read_snapshot(path: Path) -> dict[str, Tensor]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = json.loads((file.metadata() or {})["masks"])
            if metadata["format"] != FORMAT:
                raise ValueError(f"it has format {metadata['format']}; this version reads {FORMAT}")
            return {
                name: torch.from_numpy(
                    np.unpackbits(file.get_tensor(name))[: math.prod(shape)].reshape(shape)
                ).bool()
                for name, shape in metadata["shapes"].items()
            }
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read the mask snapshot {path}: {error}.") from None

"""The Hugging Face models inside a model, as folders that `from_pretrained` opens."""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn


def pretrained_parts(model: nn.Module) -> dict[str, Any]:
    """The outermost ones, by name. It may be the model itself, or lie inside a wrapper."""
    # Nobody has such a model without having loaded this module, which is slow to import.
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:
        return {}
    if isinstance(model, modeling.PreTrainedModel):
        return {"": model}
    return {
        f"{name}.{inner}".rstrip("."): part
        for name, child in model.named_children()
        for inner, part in pretrained_parts(child).items()
    }


def objection(model: nn.Module) -> str | None:
    """Why `from_pretrained` could not build the model again, as after shrinking."""
    for part in pretrained_parts(model).values():
        try:
            with torch.device("meta"):
                built = type(part)(copy.deepcopy(part.config))
        except (TypeError, ValueError) as error:
            return f"a {type(part).__name__} cannot be built from its config ({error})"
        described = {key: tensor.shape for key, tensor in built.state_dict().items()}
        for key, tensor in part.state_dict().items():
            if described.get(key) != tensor.shape:
                return f"the model's config does not give {key} its shape {tuple(tensor.shape)}"
    return None


def save_folder(model: nn.Module, folder: Path) -> None:
    for _, part, own in _placed(model, folder):
        part.save_pretrained(own)


def load_folder(folder: Path, model: nn.Module) -> nn.Module:
    """`model`, with each Hugging Face model in it replaced by the one that the folder gives."""
    for name, part, own in _placed(model, folder):
        loaded = type(part).from_pretrained(own, local_files_only=True).to(part.device)
        if not name:
            return loaded
        model.set_submodule(name, loaded)
    return model


def _placed(model: nn.Module, folder: Path) -> list[tuple[str, Any, Path]]:
    """If there are several, each has a subfolder."""
    parts = pretrained_parts(model)
    return [(n, part, folder / n if len(parts) > 1 else folder) for n, part in parts.items()]

"""The Hugging Face models inside a model, as folders that `from_pretrained` opens."""

import copy
import os
import sys
import textwrap
from pathlib import Path
from typing import Any

from torch import nn

from workbench._errors import InputError, require_type
from workbench.nn.modules.adapters import adapters_in
from workbench.packing.shrunk_config import described, fitting_config, shapes_of
from workbench.surgery.resize import structure

_HAD_CACHE = "_had_cache"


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


def turn_cache_off(model: Any) -> None:
    """Training has no use for a key-value cache, and a recomputed block would add to it twice. An
    export turns it on again."""
    if getattr(model.config.get_text_config(), "use_cache", False):
        vars(model)[_HAD_CACHE] = True
        _set_cache(model.config, False)


def _set_cache(config: Any, on: bool) -> None:
    for own in (config, config.get_text_config()):
        if hasattr(own, "use_cache"):
            own.use_cache = on


def fit_configs(model: nn.Module) -> bool:
    """Gives each shrunk part a config of its new sizes, where there is one. Says if any got one."""
    shrunk = (part for part in pretrained_parts(model).values() if structure(part))
    configs = {part: fitting_config(part) for part in shrunk if objection(part)}
    for part, config in configs.items():
        part.config = config or part.config
    return any(configs.values())


def objection(model: nn.Module) -> str | None:
    """Why `from_pretrained` could not build the model again."""
    for part in pretrained_parts(model).values():
        if adapters_in(part):
            return "the model has adapters, so export what merge_and_unload() gives"
        try:
            shapes = described(part, part.config)
        except (TypeError, ValueError) as error:
            return f"a {type(part).__name__} cannot be built from its config ({error})"
        for key, shape in shapes_of(part).items():
            if shapes.get(key) != shape:
                return f"the model's config does not give {key} its shape {tuple(shape)}"
    return None


def save_folder(model: nn.Module, folder: Path) -> None:
    for _, part, own in _placed(model, folder):
        part.save_pretrained(own)
        if vars(part).get(_HAD_CACHE):
            _set_cache(config := copy.deepcopy(part.config), True)
            config.save_pretrained(own)


def save_tokenizers(model: nn.Module, folder: Path, given: Any) -> list[str]:
    """By default, the one that lies where a model was loaded from. Returns notes on any missing."""
    notes = []
    for _, part, own in _placed(model, folder):
        if given is not None or part.main_input_name == "input_ids":
            try:
                _tokenizer(part.name_or_path if given is None else given).save_pretrained(own)
            except InputError as error:
                if given is not None:
                    raise
                notes.append(f"{folder.name} has no tokenizer: {error}")
    return notes


def _tokenizer(source: Any) -> Any:
    from transformers import AutoTokenizer

    if hasattr(source, "save_pretrained"):
        return source
    require_type("tokenizer", source, str | os.PathLike, "a tokenizer, its name or its folder")
    if not source:
        raise InputError("the model was not loaded from anywhere. Give one as `tokenizer`.")
    try:
        found = AutoTokenizer.from_pretrained(
            str(Path(source).expanduser()), trust_remote_code=False
        )
    except Exception as error:  # the hub's client and each file format have errors of their own
        cause = textwrap.shorten(str(error), 200)
        raise InputError(f"cannot load a tokenizer from {source}: {cause}") from error
    if len(found) <= len(found.all_special_tokens):  # what a folder with a model alone gives
        raise InputError(f"{source} holds none.")
    return found


def load_folder(folder: Path, model: nn.Module) -> nn.Module:
    """`model`, with each Hugging Face model in it replaced by the one that the folder gives."""
    for name, part, own in _placed(model, folder):
        loaded = type(part).from_pretrained(own, local_files_only=True).to(part.device)
        if vars(part).get(_HAD_CACHE):
            turn_cache_off(loaded)
        if not name:
            return loaded
        model.set_submodule(name, loaded)
    return model


def _placed(model: nn.Module, folder: Path) -> list[tuple[str, Any, Path]]:
    """If there are several, each has a subfolder."""
    parts = pretrained_parts(model)
    return [(n, part, folder / n if len(parts) > 1 else folder) for n, part in parts.items()]

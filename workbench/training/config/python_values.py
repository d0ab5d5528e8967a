"""Config keys that `wb.train` is given as Python values."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from workbench._errors import InputError
from workbench.training.config.compose import Request
from workbench.training.config.describe import describe
from workbench.training.config.yaml_files import group_folder
from workbench.training.config.yaml_values import quoted

_WHOLE = ("layers", "serialization")  # their mappings are keyed by globs, which may hold dots


def with_values(request: Request, keys: Mapping[str, Any]) -> Request:
    """Text for a group, such as `optimizer="sgd"`, chooses from it as the command line does."""
    words: list[str] = []
    values: dict[str, Any] = {}
    for key, value in keys.items():
        value = _plain(key, value)
        is_group = any(group_folder(folder, key) for folder in request.folders)
        if isinstance(value, str) and (is_group or key == "resume"):
            words.append(f"{'+' * (key == 'exp')}{key}={quoted(value)}")
        else:
            values |= dict(_leaves(key, value))
    return replace(request, overrides=[*request.overrides, *words], values=values)


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A mapping changes the keys that it names. One with a `_target_` replaces them all."""
    if isinstance(value, dict) and "_target_" not in value and key not in _WHOLE:
        for name, own in value.items():
            yield from _leaves(f"{key}.{name}", own)
    else:
        yield key, value


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _plain(f"{key}.{name}", own) for name, own in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(key, own) for own in value]
    if isinstance(value, os.PathLike | torch.device):
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(node := describe(value), str) and not isinstance(value, str):
        raise InputError(f"{key} cannot be written in a config, since it is {node}.")
    return node

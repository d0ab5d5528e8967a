"""The sharded tensors of a checkpoint, in a folder of `torch.distributed.checkpoint`'s.

In their place the checkpoint has their keys in that folder, and under `shards` its checksums.
"""

import contextlib
import pickle
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from workbench._files import crc32
from workbench._internals.torch import keystr, tree_map_only, tree_map_with_path
from workbench.sparsity.engine.shards import is_sharded

_PREFIX = "shard:"


def write(folder: Path, state: Mapping[str, Any], leads: bool) -> Mapping[str, Any]:
    """Returns what is left of `state`. Every rank must call this."""
    if not any(map(is_sharded, state["model"].values())):
        return state
    tensors = {}

    def take(path: Any, leaf: Any) -> Any:
        if not is_sharded(leaf):
            return leaf
        tensors[key := _PREFIX + keystr(path)] = leaf
        return key

    rest = tree_map_with_path(take, state)
    from torch.distributed import checkpoint  # slow to import

    with _plain_errors():
        checkpoint.save(tensors, checkpoint_id=folder)
    return {**rest, "shards": _checksums(folder) if leads else None}


def read(folder: Path, state: dict[str, Any]) -> dict[str, Any]:
    """Puts the tensors back whole, whatever number of ranks wrote them."""
    if "shards" not in state:
        return state
    if odd := sorted({name for name, _ in _checksums(folder).items() ^ state["shards"].items()}):
        raise ValueError(f"{folder / odd[0]} is missing or has changed")
    from torch.distributed import checkpoint

    with (folder / ".metadata").open("rb") as file:
        _IndexOnly(file).load()
    reader = checkpoint.FileSystemReader(folder)
    index: Any = reader.read_metadata().state_dict_metadata
    if not all(isinstance(own, checkpoint.TensorStorageMetadata) for own in index.values()):
        raise ValueError(f"{folder} holds something other than tensors")
    tensors = {key: torch.empty(own.size, dtype=own.properties.dtype) for key, own in index.items()}
    with warnings.catch_warnings(), _plain_errors():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        checkpoint.load(tensors, storage_reader=reader, no_dist=True)
    return tree_map_only(str, lambda text: tensors.get(text, text), state)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """torch wraps them in a BaseException, which would pass every handler."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        yield
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


class _IndexOnly(pickle.Unpickler):
    """torch unpickles the index as it is, so this first refuses one that would run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch":
            allowed = name == "Size" or isinstance(vars(torch).get(name), torch.dtype)
        elif module == "torch.distributed.checkpoint.metadata":
            allowed = name.endswith(("Metadata", "Meta", "Index", "Properties", "_ENCODING"))
        else:
            allowed = f"{module}.{name}" in (
                "torch.distributed.checkpoint.filesystem._StorageInfo",
                "torch.serialization._get_layout",
                "pathlib.PosixPath",
                "pathlib._local.PosixPath",
            )
        if not allowed or "." in name:
            raise pickle.UnpicklingError(f"the index of its shards names {module}.{name}")
        return super().find_class(module, name)


def _checksums(folder: Path) -> dict[str, int]:
    return {own.name: crc32(own) for own in [*folder.glob(".metadata"), *folder.glob("*.distcp")]}

"""`wb.load_packed`: everything is checked and unpacked before the model is touched."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from workbench._errors import InputError, about, require_type
from workbench.packing import serving
from workbench.packing.contents import Contents, stored_dtype
from workbench.packing.dtypes import as_bytes, dtype_name, from_bytes
from workbench.packing.sparse import Sparse, unpack
from workbench.packing.state import as_pruned_by, checked_state, pruned_at_run_time, ties
from workbench.sparsity.engine import shards, watch
from workbench.surgery.resize import plan_resize

Model = TypeVar("Model", bound=nn.Module)

_KEYS_SHOWN = 5


def load_packed(path: str | os.PathLike[str], model: Model, backend: str | None = None) -> Model:
    """Loads a file from `wb.save_packed` into a model, bit for bit, and returns the model.

    Args:
        path: The file. It is not trusted: if it is damaged or is another model's, an `InputError`
            says why, and the model stays as it was.
        model: Built as the saved one was. If that one was then shrunk, this one is resized.
        backend: If given, the model is frozen for inference, and its sparse layers run on this
            back end, each packed once.

    Example:
        >>> wb.save_packed(wb.sparsify(nn.Linear(64, 64)).finalize(), "model.safetensors")
        >>> wb.check_mask(wb.load_packed("model.safetensors", nn.Linear(64, 64)).weight, "2:4")
        True
    """
    require_type("path", path, str | os.PathLike, "the path of a file")
    state = checked_state(model)
    if backend is not None:
        serving.check(model, backend)
    if any(map(shards.is_sharded, state.values())):
        raise InputError("the model is sharded. Load the packed file first, and shard it after.")
    with about(f"cannot load {os.fspath(path)}"):
        contents = Contents.read(Path(path).expanduser())
        with about("the model does not match the file"):
            resize = plan_resize(model, contents.structure)
            _check_keys(contents, resize.shapes)
            dtypes = {key: _dtype_of(key, state) for key in resize.shapes}
            for key, shape in resize.shapes.items():
                _check_form(contents, key, dtypes[key], shape)
        _check_resizable(state, resize.shapes)
        # Only now is it safe to allocate what the file's shapes ask for.
        loaded = _unpacked(contents, dtypes)
        with about("the model does not match the file"):
            _check_ties(loaded, state)
            _check_run_time_pruning(loaded, model, state)
    resize.apply()
    state.update(loaded)  # the model's own dict, which carries its modules' versions
    model.load_state_dict(state)
    if backend is not None:
        serving.serve(model, backend)
    return model


def _check_keys(contents: Contents, keys: Collection[str]) -> None:
    wanted, held = set(keys), {*contents.tensors, *contents.tied}
    only = {"model": sorted(wanted - held), "file": sorted(held - wanted)}
    if odd := [f"only the {side} has {_listed(own)}" for side, own in only.items() if own]:
        raise InputError(f"{'; '.join(odd)}.")


def _listed(keys: Sequence[str]) -> str:
    more = len(keys) - _KEYS_SHOWN
    return ", ".join(keys[:_KEYS_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _dtype_of(key: str, state: Mapping[str, Tensor]) -> torch.dtype:
    """A bias that resizing is about to add is like its layer's weight."""
    return state[key if key in state else key.removesuffix("bias") + "weight"].dtype


def _check_form(contents: Contents, key: str, dtype: torch.dtype, shape: Sequence[int]) -> None:
    owner = contents.tied.get(key, key)
    stored = contents.tensors[owner]
    held = contents.dtypes.get(owner, dtype_name(stored_dtype(stored)))
    if held != dtype_name(dtype):
        raise InputError(
            f"{key} has dtype {dtype_name(dtype)} in the model, and {held} in the file. "
            "Load it as it was saved, and convert the model afterwards."
        )
    wanted = (*shape, dtype.itemsize) if owner in contents.dtypes else tuple(shape)
    if tuple(stored.shape) != wanted:
        raise InputError(
            f"{key} has shape {wanted} in the model, and {tuple(stored.shape)} in the file."
        )


def _check_resizable(state: Mapping[str, Tensor], shapes: Mapping[str, Sequence[int]]) -> None:
    resized = [tensor for key, tensor in state.items() if tensor.shape != shapes[key]]
    if watch.holding(tensor for tensor in resized if isinstance(tensor, nn.Parameter)):
        raise InputError(
            "it would shrink weights whose masks a Sparsifier holds. Call finalize() first."
        )


def _unpacked(contents: Contents, dtypes: Mapping[str, torch.dtype]) -> dict[str, Tensor]:
    loaded = {}
    for key, stored in contents.tensors.items():
        with about(f"the file is damaged: {key}"):
            tensor = unpack(stored) if isinstance(stored, Sparse) else stored
            if key in contents.dtypes:
                tensor = from_bytes(tensor, dtypes[key])
            if tensor.dtype == torch.bool and (as_bytes(tensor) > 1).any():
                raise InputError("it holds a bool that is neither 0 nor 1.")
        loaded[key] = tensor
    return loaded | {key: loaded[owner] for key, owner in contents.tied.items()}


def _check_ties(loaded: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
    """`load_state_dict` would let the last of them overwrite the others."""
    for key, owner in ties(state).items():
        if not torch.equal(as_bytes(loaded[key]), as_bytes(loaded[owner])):
            raise InputError(f"{key} and {owner} are tied in the model, and differ in the file.")


def _check_run_time_pruning(
    loaded: Mapping[str, Tensor], model: nn.Module, state: Mapping[str, Tensor]
) -> None:
    for key, layer in pruned_at_run_time(model, state).items():
        if as_pruned_by(layer, loaded[key]).count_nonzero() != loaded[key].count_nonzero():
            raise InputError(
                f"its {type(layer).__name__} would prune {key} further, and so compute something "
                "else. Load the file into stock Linears."
            )

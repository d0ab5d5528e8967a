"""Refuses what cannot fit in memory before it is made, and words running out of it."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from workbench._errors import InputError, TrainingError, is_out_of_memory
from workbench.data._source import Batch
from workbench.native.memory import total_bytes
from workbench.training.config.settings import Settings


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


@contextlib.contextmanager
def model_within_memory(node: Any) -> Iterator[None]:
    """A weight is registered before it is initialised, and until then takes no memory."""
    sizes: dict[tuple[int, str], int] = {}
    total, most = 0, total_bytes()

    def count(module: nn.Module, name: str, weight: Any) -> None:
        nonlocal total
        size = 0 if nn.parameter.is_lazy(weight) or not weight.is_cpu else weight.nbytes
        total += size - sizes.get((id(module), name), 0)
        sizes[id(module), name] = size
        if total > most:
            raise InputError(
                f"with {_sizes_in(node)}, its weights take over {_gigabytes(total)}, and this "
                f"machine has {_gigabytes(most)}."
            )

    with register_module_parameter_registration_hook(count):
        yield


def require_room_for_batch(sample: Batch, batch_size: int) -> None:
    size = batch_size * sum(t.nbytes for t in sample if isinstance(t, torch.Tensor))
    if size > (most := total_bytes()):
        raise InputError(
            f"trainer.batch_size={batch_size} makes batches of {_gigabytes(size)}, and this "
            f"machine has {_gigabytes(most)}."
        )


@contextlib.contextmanager
def explaining_memory(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        trainer = settings.trainer
        amount = re.search(r"allocate ([\d.]+ \w+)", str(error))
        raise TrainingError(
            f"out of memory{f' for {amount[1]} more' if amount else ''}, with trainer.batch_size="
            f"{trainer.batch_size}, trainer.accumulate={trainer.accumulate}, "
            f"{_sizes_in(settings.model, 'model.')} and "
            f"{_sizes_in(settings.data, 'data.')}. Make one smaller, raise trainer.accumulate, or "
            "set trainer.activation_checkpointing=true."
        ) from error


def _sizes_in(node: Any, prefix: str = "") -> str:
    items = node.items() if isinstance(node, Mapping) else ()
    sizes = [f"{prefix}{key}={own}" for key, own in items if type(own) in (int, list)]
    return ", ".join(sizes) or f"the {prefix.rstrip('.') or 'model'} as it is"

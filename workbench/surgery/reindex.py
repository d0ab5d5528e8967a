"""Takes the same indices from each tensor that a channel runs through, and from its optimizer
state."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from workbench._errors import InputError
from workbench.surgery.graph import Channels, Graph

Pick = Callable[[Channels], np.ndarray]  # from the channels along a dimension, to the indices taken


@dataclass(frozen=True)
class Reindex:
    """By dimension. A grouped convolution's dimension 1 has a row of indices for each group."""

    indices: dict[int, np.ndarray]

    def __call__(self, tensor: Tensor) -> Tensor:
        """Passes over a dimension of size 1, such as Adafactor's factors have."""
        result = tensor.detach()
        for dim in sorted(self.indices, reverse=True):
            index = torch.from_numpy(self.indices[dim]).to(tensor.device)
            if tensor.shape[dim] > 1 and index.ndim == 1:
                result = result.index_select(dim, index)
            elif tensor.shape[dim] > 1:
                groups = zip(result.chunk(len(index)), index, strict=True)
                result = torch.cat([group.index_select(dim, own) for group, own in groups])
        for layout in () if tensor.is_sparse else (torch.channels_last, torch.channels_last_3d):
            if tensor.is_contiguous(memory_format=layout) and not tensor.is_contiguous():
                return result.contiguous(memory_format=layout)
        return result


def reindexings(graph: Graph, pick: Pick, among: Sequence[Tensor] = ()) -> dict[Tensor, Reindex]:
    """For each tensor that changes, by default of all the parameters and buffers."""
    found = {}
    for tensor in among or (*graph.model.parameters(), *graph.model.buffers()):
        axes = dict(enumerate(graph.flow.held.get(id(tensor), ())))
        if id(tensor) in graph.flow.grouped:
            axes[1] = graph.flow.grouped[id(tensor)]
        each = {
            dim: np.apply_along_axis(pick, -1, graph.of(axis))
            for dim, axis in axes.items()
            if axis is not None
        }
        if changed := {d: own for d, own in each.items() if not _is_all(own, tensor.shape[d])}:
            found[tensor] = Reindex(changed)
    return found


def _is_all(indices: np.ndarray, size: int) -> bool:
    return indices.shape[-1] == size and bool((indices == np.arange(size)).all())


def check_optimizers(optimizers: Sequence[Optimizer]) -> None:
    for optimizer in optimizers:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise InputError(
                "LBFGS keeps its state in one flat vector, which cannot follow the channels. "
                "Leave the optimizer out, and build a new one afterwards."
            )


def moments(optimizers: Sequence[Optimizer], parameter: Tensor) -> Iterator[tuple[Any, Any]]:
    """Each state table and key whose tensor is laid out as the parameter is."""
    for optimizer in optimizers:
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if isinstance(value, Tensor) and value.numel() > 1:
                pairs = zip(value.shape, parameter.shape, strict=False)
                if value.ndim != parameter.ndim or any(own not in (1, n) for own, n in pairs):
                    raise InputError(
                        f"{type(optimizer).__name__} holds {key!r} of shape {tuple(value.shape)} "
                        f"for a parameter of shape {tuple(parameter.shape)}, and it cannot follow "
                        "the channels. Leave the optimizer out, and build a new one afterwards."
                    )
                yield state, key

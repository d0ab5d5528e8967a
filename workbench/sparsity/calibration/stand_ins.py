"""Other values for a model's weights, made only while their block runs.

The model keeps its own weights, and each operator that reads one is handed the stand-in. So
calibration neither writes to the model nor holds a copy of it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from workbench._internals.torch import storage_id
from workbench.sparsity.engine.sparse_param import SparseParam


def block_of(layer: SparseParam) -> str:
    """`blocks.3` for `blocks.3.mlp.up.weight`. A layer in no numbered block is its own."""
    match = re.match(r"((.*?\.)??\d+)\.", layer.name)
    return match[1] if match else layer.uses[0].module_name


def storage_of(tensor: Tensor) -> int:
    return storage_id(tensor) if tensor.layout == torch.strided else 0


class StandIns:
    """By default each is the dense weight. `makers` may say otherwise.

    A weight is known by the stretch of memory that its anchor covers. That is the parameter's own,
    unless it has gaps or is another's too.
    """

    def __init__(self, layers: Sequence[SparseParam]) -> None:
        self.makers: dict[SparseParam, Callable[[], Tensor]] = {
            layer: layer.dense for layer in layers if layer.latent is not None
        }
        self.anchors: dict[SparseParam, Tensor] = {}
        self._stretches: dict[int, list[tuple[range, SparseParam]]] = defaultdict(list)
        self._block: str | None = None
        self._made: dict[SparseParam, Tensor] = {}
        for layer in layers:
            own = layer.weight
            if own.stride() != torch.empty_like(own, device="meta").stride() or self.find(own):
                own = own.clone()
            start, self.anchors[layer] = int(own.storage_offset()), own
            self._stretches[storage_of(own)].append((range(start, start + own.numel()), layer))

    def find(self, tensor: Tensor) -> tuple[SparseParam, int] | None:
        """The layer whose weight this is a view of, and how far into that it begins."""
        for stretch, layer in self._stretches.get(storage_of(tensor), ()):
            if (start := int(tensor.storage_offset())) in stretch:
                return layer, start - stretch.start
        return None

    def forget(self) -> None:
        self._block, self._made = None, {}

    def for_argument(self, given: Any, written: bool = False) -> Any:
        if type(given) is list:
            return [self.for_argument(own, written) for own in given]
        if not (isinstance(given, Tensor) and (found := self.find(given))):
            return given
        layer, offset = found
        if not (written or layer in self.makers):
            return given
        values = self._values(layer)
        if written:  # as an Embedding with `max_norm` does
            self.makers[layer] = lambda: values
        return values.as_strided(given.shape, given.stride(), offset)

    def _values(self, layer: SparseParam) -> Tensor:
        if layer not in self._made:
            if block_of(layer) != self._block:
                self._block, self._made = block_of(layer), {}
            self._made[layer] = self.makers.get(layer, layer.dense)().to(layer.parameter.device)
        return self._made[layer]

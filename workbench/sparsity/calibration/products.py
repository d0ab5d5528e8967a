"""Sees what each weight is multiplied by, below the modules: so inside attention and RNNs too."""

import contextlib
import functools
import itertools
import math
import re
import string
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from workbench._errors import InputError
from workbench._internals.torch import TO_COPY, TorchDispatchMode, storage_id
from workbench.patterns._ranking import summable
from workbench.sparsity.calibration.batches import substituted
from workbench.sparsity.calibration.head_start import HeadStart
from workbench.sparsity.engine import shards
from workbench.sparsity.engine.sparse_param import SparseParam

Summarise = Callable[[Tensor], Tensor]
_Sums = dict[SparseParam, tuple[Tensor, int]]  # a summary, and how many tokens it sums

_aten = torch.ops.aten
_INPUT_AT = {_aten.mm: 0, _aten.bmm: 0, _aten.convolution: 0, _aten.addmm: 1, _aten.baddbmm: 1}
_COPIES = (TO_COPY, _aten.clone)  # autocast and broadcasting make these of a weight


@dataclass(frozen=True)
class Product:
    layer: SparseParam
    multiplications: int  # were the weight dense
    inputs: Callable[[], Tensor]  # (groups, tokens, reduction), a kernel's channels last


class _Watch(TorchDispatchMode):
    def __init__(
        self, weights: Mapping[SparseParam, Tensor], see: Callable[[Product], None]
    ) -> None:
        super().__init__()
        self._see = see
        self._weights = {_storage(weight): layer for layer, weight in weights.items()}
        self._copies: list[Tensor] = []  # alive, so that no other tensor takes their address

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operator = func(*args, **kwargs or {}), func.overloadpacket
        if operator in _COPIES and (layer := self._weights.get(_storage(args[0]))):
            self._weights[_storage(result)] = layer
            self._copies.append(result)
        elif operator in _INPUT_AT:
            x, weight, *rest = args[_INPUT_AT[operator] :]
            layer = self._weights.get(_storage(weight))
            if layer and operator is _aten.convolution:
                tokens = len(x) * (x if rest[4] else result).shape[2:].numel()
                self._see(
                    Product(layer, tokens * weight.numel(), lambda: _patches(x, weight, *rest))
                )
            elif layer and x.shape[-1] == layer.shape[-1]:
                count = x.numel() * weight.shape[-1]
                self._see(Product(layer, count, lambda: x.reshape(1, -1, x.shape[-1])))
        return result


def _storage(tensor: Tensor) -> int:
    return storage_id(tensor) if tensor.layout == torch.strided else 0


def _patches(x: Tensor, weight: Tensor, bias: Any, *geometry: Any) -> Tensor:
    """Unfolds the input of any convolution, by convolving each channel with one-hot kernels."""
    channels, kernel, groups = x.shape[1], weight.shape[2:], geometry[5]
    positions = math.prod(kernel)
    one_hot = torch.eye(positions, dtype=x.dtype, device=x.device).repeat(channels, 1)
    shape = (channels, positions) if geometry[3] else (channels * positions, 1)
    unfolded = _aten.convolution(x, one_hot.view(*shape, *kernel), None, *geometry[:5], channels)
    parts = unfolded.reshape(len(x), groups, channels // groups, positions, -1)
    return parts.permute(1, 0, 4, 3, 2).flatten(3).flatten(1, 2)


def watch(
    weights: Mapping[SparseParam, Tensor], run: Callable[[], object], see: Callable[[Product], None]
) -> None:
    with substituted(weights), torch.no_grad(), _Watch(weights, see):
        run()


def multiplications(layers: Sequence[SparseParam]) -> dict[SparseParam, int]:
    """How many each layer would make, if dense, in a forward pass on the example inputs."""
    calibration, counts = layers[0].context.calibration, Counter[SparseParam]()
    with calibration.trial(evaluating=True):
        watch(
            {layer: layer.dense() for layer in layers},
            lambda: calibration.call(calibration.example_inputs),
            lambda product: counts.update({product.layer: product.multiplications}),
        )
    return counts


class _Enough(Exception):
    """Ends a forward pass that has nothing more to show."""


def energy(inputs: Tensor) -> Tensor:
    return inputs.square().sum(1)


def gram(inputs: Tensor) -> Tensor:
    return inputs.mT @ inputs


def block_of(layer: SparseParam) -> str:
    """`blocks.3` for `blocks.3.mlp.up.weight`. A layer in no numbered block is its own."""
    match = re.match(r"((.*?\.)??\d+)\.", layer.name)
    return match[1] if match else layer.uses[0].module_name


def require_whole(layers: Sequence[SparseParam], whose: str) -> None:
    if any(shards.is_sharded(layer.parameter) for layer in layers):
        raise InputError(
            f"{whose} runs the model itself, which it cannot once that is sharded. "
            "Prune first and finalize; then shard, and hold the result with masks=."
        )


class Inputs:
    """The calibration inputs of some layers, a block at a time. The model runs on copies of their
    weights, and what is pruned in those shows in the inputs of later blocks."""

    def __init__(self, layers: Sequence[SparseParam], whose: str) -> None:
        self._layers, self._whose, self._data = layers, whose, layers[0].context.calibration
        self._chosen: dict[SparseParam, tuple[Tensor, Tensor | None]] = {}
        self._block: str | None = None
        self._sums: dict[object, _Sums] = {}
        self._head = HeadStart()

    @functools.cached_property
    def weights(self) -> dict[SparseParam, Tensor]:
        self._data.require(self._whose, loss=False)
        require_whole(self._layers, self._whose)
        return {layer: layer.dense() for layer in self._layers}

    @functools.cached_property
    def _calls(self) -> list[SparseParam]:
        weights, calls = self.weights, list[SparseParam]()
        with self._data.trial(evaluating=True):
            first = self._data.batches()[0]
            watch(weights, lambda: self._data.run(first), lambda seen: calls.append(seen.layer))
        return calls

    def in_order(self, summarise: Summarise) -> Iterator[tuple[SparseParam, Tensor]]:
        """Each layer as the model calls them, with the mean of what `summarise` sums."""
        for _, block in itertools.groupby(dict.fromkeys([*self._calls, *self._layers]), block_of):
            for layer, (total, tokens) in self._summed(list(block), summarise).items():
                yield layer, total / tokens

    def note(self, layer: SparseParam, mask: Tensor, values: Tensor | None) -> None:
        """A layer's next mask and values, which `sum_for` puts in once it leaves that block."""
        self._chosen[layer] = mask, values

    def sum_for(self, layer: SparseParam, summarise: Summarise) -> Tensor:
        if (block := block_of(layer)) != self._block:
            for own, (mask, values) in self._chosen.items():
                weight = self.weights[own]
                (weight if values is None else weight.copy_(values)).masked_fill_(~mask, 0)
            self._block, self._sums, self._chosen = block, {}, {}
        if summarise not in self._sums:
            members = [own for own in self._layers if block_of(own) == block]
            self._sums[summarise] = self._summed(members, summarise)
        return self._sums[summarise][layer][0]

    def _summed(self, block: list[SparseParam], summarise: Summarise) -> _Sums:
        batches = self._data.batches()
        room = sum(weight.nbytes for weight in self.weights.values())
        head, self._head = self._head, HeadStart(self._passed(block), room)
        one = functools.partial(self._of_batch, block, self._later(block), summarise)

        def short(index: int) -> _Sums | None:
            # What the model makes of the stand-ins may be any error. The whole run then decides.
            with contextlib.suppress(Exception), head.taken(index):
                own = one(index)
                return own if all(total.isfinite().all() for total, _ in own.values()) else None
            return None

        with self._data.trial(evaluating=True):
            check = short(0) if 0 in head and 1 in head else None
        with self._data.trial(evaluating=True):
            sums = one(0)
            trusted = _same(check, sums)
            for index in range(1, len(batches)):
                own = short(index) if trusted and index in head else None
                for layer, (total, tokens) in (own or one(index)).items():
                    _add(sums, layer, total, tokens)
        for layer in block:
            if layer not in sums or not sums[layer][1]:
                raise InputError(
                    f"no calibration batch was multiplied by {layer.name}, so there are no inputs "
                    "to score it by. Leave it out with `exclude`."
                )
            if not sums[layer][0].isfinite().all():
                raise InputError(f"the calibration inputs of {layer.name} hold NaN or infinity.")
        return {layer: sums[layer] for layer in block}

    def _later(self, block: list[SparseParam]) -> set[SparseParam]:
        """The layers at whose first call the block has nothing more to show."""
        calls = self._calls
        if set(calls) != set(self.weights):
            return set()
        last = max((i for i, layer in enumerate(calls) if layer in block), default=0)
        return set(calls[last:]) - {*calls[:last], *block}

    def _of_batch(
        self, block: list[SparseParam], later: set[SparseParam], summarise: Summarise, index: int
    ) -> _Sums:
        weights, sums = self.weights, _Sums()

        def see(product: Product) -> None:
            if product.layer in later:
                raise _Enough
            if product.layer in block:
                inputs = product.inputs()
                _add(sums, product.layer, summarise(inputs.to(summable(inputs))), inputs.shape[1])

        with self._head.recording(index), contextlib.suppress(_Enough):
            watch(weights, functools.partial(self._data.run, self._data.batches()[index]), see)
        return sums

    def _passed(self, block: list[SparseParam]) -> list[nn.Module]:
        """The numbered blocks of the same list that the model calls before this one."""
        parent = block_of(block[0]).rpartition(".")[0]
        earlier = itertools.takewhile(lambda layer: layer not in block, self._calls)
        named = self._data.model.named_modules()
        modules = {name: own for name, own in named if not isinstance(own, torch.jit.ScriptModule)}
        return [
            modules[name]
            for name in dict.fromkeys(map(block_of, earlier))
            if name in modules and name.rstrip(string.digits) == (parent and f"{parent}.")
        ]


def _add(sums: _Sums, layer: SparseParam, total: Tensor, tokens: int) -> None:
    before, count = sums.get(layer, (0, 0))
    sums[layer] = before + total, count + tokens


def _same(ours: _Sums | None, whole: _Sums) -> bool:
    if not ours or ours.keys() != whole.keys():
        return False
    return all(torch.equal(ours[x][0], whole[x][0]) and ours[x][1] == whole[x][1] for x in ours)

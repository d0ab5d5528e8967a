"""A model's channels: which tensors each runs through, and which cannot change and why."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench._errors import InputError
from workbench.surgery import movement
from workbench.surgery.flow import Axis, Balance, Factor, Flow, Labels, Producer
from workbench.surgery.rules import rule_for
from workbench.surgery.trace import Example, Trace, Value

Channels = np.ndarray  # numbers, from 0 to Graph.size

OUTPUT = "they are an output of the model"


def first_trace(model: nn.Module, inputs: Any) -> tuple[Example, Trace]:
    """Takes in the branches of training too, if evaluation leaves some parameter unused."""
    require_plain(model)
    if inputs is None:
        raise InputError("example_inputs must be the model's argument, or a tuple or dict of them.")
    example = Example(model, inputs, lambda op: rule_for(op) is not None)
    trace = example.trace()
    if (error := trace.error) is not None:
        raise InputError(
            f"the model cannot run on example_inputs: {type(error).__name__}: {error}"
        ) from error
    if not trace.results:
        raise InputError("the model returns no tensor, so there is no output to preserve.")
    if unused(model, trace):
        both = dataclasses.replace(example, training_too=True)
        if (longer := both.trace()).error is None:
            return both, longer
    return example, trace


def unused(model: nn.Module, trace: Trace) -> list[str]:
    used = {id(value.held) for step in trace.steps for value in step.inputs}
    return [name for name, parameter in model.named_parameters() if id(parameter) not in used]


def require_plain(model: nn.Module) -> None:
    wrappers = nn.parallel.DistributedDataParallel | nn.DataParallel | torch.jit.ScriptModule
    for module in model.modules():
        if isinstance(module, wrappers):
            raise InputError(
                f"the channels of a {type(module).__name__} cannot be changed. Work on the plain "
                "model, and wrap it afterwards."
            )
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise InputError(f"{name} has no values yet. Initialise the model first.")
        if type(parameter.data) is not Tensor:
            raise InputError(
                f"{name} is a {type(parameter.data).__name__}, whose channels cannot be changed. "
                "Shard or quantise the model afterwards."
            )


@dataclass
class Rigid:
    """Where the model's own code turned out to fix a size."""

    factors: dict[Factor, str] = field(default_factory=dict)
    values: dict[Value, str] = field(default_factory=dict)


class Graph:
    """`pinned` has the reason for each channel that cannot change, and "" for the rest.

    With `hidden_may_change`, a returned tensor is free if it also feeds a later layer. `whole` are
    the ids of weights whose outputs must stay.
    """

    def __init__(
        self,
        model: nn.Module,
        trace: Trace,
        rigid: Rigid | None = None,
        hidden_may_change: bool = False,
        whole: Iterable[int] = (),
    ) -> None:
        self.model, self.trace, rigid = model, trace, rigid or Rigid()
        self.flow = flow = _flow(trace, rigid)
        _balance_attention(model, flow)
        roots, self._channels = np.unique(flow.roots(), return_inverse=True)
        self.size = len(roots)
        self.producers = list({(id(p.weight), p.labels.shape): p for p in flow.producers}.values())
        self.names = {id(p): name for name, p in model.named_parameters()}
        self.names |= {id(b): name for name, b in model.named_buffers()}
        self.produced = self.marked(p.labels for p in self.producers if not p.depthwise)
        self.returned = self.marked(a for value in trace.returned for a in self._all_axes(value))

        self.pinned = np.full(self.size, "", object)
        final = self.returned & ~self._feed_later() if hidden_may_change else self.returned
        self._pin(np.flatnonzero(final), OUTPUT)
        excluded = set(whole)
        for producer in self.producers:
            if id(producer.weight) in excluded:
                self._pin(self.of(producer.labels), "excluded")
        for labels, reason in flow.pins:
            self._pin(self.of(labels), reason)
        self._pin(np.flatnonzero(~self.produced), "no layer makes them")
        self._spread_pins()
        for (step, _), reason in rigid.factors.items():  # the first cause, of whatever came of it
            channels = np.flatnonzero(self.marked(flow.known[step.inputs[0]]))
            self.pinned[channels[self.pinned[channels] != ""]] = reason
        self.free = self.pinned == ""

    def of(self, labels: Labels) -> Channels:
        return self._channels[labels]

    def marked(self, axes: Iterable[Axis]) -> np.ndarray:
        """For each channel, whether it lies along any of these."""
        marks = np.zeros(self.size, bool)
        for axis in axes:
            if axis is not None:
                marks[self.of(axis)] = True
        return marks

    def layer_of(self, producer: Producer) -> str:
        """The module's name, or the weight's if it is the model's own."""
        name, step = self.names[id(producer.weight)], producer.step
        if any(own is producer.weight for own in step.module.parameters(recurse=False)):
            return step.key[0] or name  # which tells a tied head from its embedding
        return name.rpartition(".")[0] or name

    @functools.cached_property
    def families(self) -> list[Channels]:
        """The free channels, grouped by the layers that make them."""
        return self._grouped_by(producer.outputs for producer in self.producers)

    @functools.cached_property
    def cells(self) -> list[Channels]:
        """Free channels that can stand in for each other: they run through the same tensors."""
        parts = (part for balance in self.flow.balances for part in balance.parts)
        return self._grouped_by([*self.axes, *parts])

    @functools.cached_property
    def axes(self) -> list[Labels]:
        """Every labelled dimension of every tensor, once."""
        each = (axis for own in self.flow.known.values() for axis in own if axis is not None)
        return list({id(axis): axis for axis in each}.values())

    def _grouped_by(self, axes: Iterable[Labels]) -> list[Channels]:
        """Two channels are together if each axis holds them equally often."""
        kinds, used = np.zeros(self.size, np.int64), 1
        for axis in axes:
            channels, counts = np.unique(self.of(axis), return_counts=True)
            distinct, own = np.unique(
                kinds[channels] * (len(axis) + 1) + counts, return_inverse=True
            )
            kinds[channels], used = used + own, used + len(distinct)
        free = np.flatnonzero(self.free)
        ordered = free[np.argsort(kinds[free], kind="stable")]
        groups = np.split(ordered, np.flatnonzero(np.diff(kinds[ordered])) + 1)
        return sorted((group for group in groups if len(group)), key=lambda group: group[0])

    def _all_axes(self, value: Value) -> list[Axis]:
        return [*self.flow.known.get(value, ()), *self.flow.stacked.get(value, ())]

    def _pin(self, channels: Channels, reason: str) -> bool:
        """The first reason stands. Returns whether any of them was free."""
        free = channels[self.pinned[channels] == ""]
        self.pinned[free] = reason
        return bool(free.size)

    def _spread_pins(self) -> None:
        """A part that cannot change holds the parts that must equal it."""
        spreading = True
        while spreading:
            spreading = False
            for balance in self.flow.balances:
                parts = [self.of(part) for part in balance.parts]
                if any((self.pinned[part] != "").all() for part in parts):
                    spreading |= self._pin(np.concatenate(parts), f"{balance.reason}, now fixed")

    def _feed_later(self) -> np.ndarray:
        """Channels that a layer reads, on the way to an output, after the last one wrote them."""
        order = {step: i for i, step in enumerate(self.trace.steps) if step in self.flow.needed}
        written, read = np.full((2, self.size), -1)
        for producer in self.flow.producers:
            if producer.step in order and not producer.depthwise:
                written[self.of(producer.labels)] = order[producer.step]
        for consumer in self.flow.consumers:
            if consumer.step in order:
                read[self.of(consumer.labels)] = order[consumer.step]
        fed = read > written
        for layers in self.flow.stacked.values():  # the lower layers of an RNN feed its last
            fed[self.of(np.concatenate(layers))] |= fed[self.of(layers[-1])].all()
        return fed


def _flow(trace: Trace, rigid: Rigid) -> Flow:
    """Starts again whenever a reshape has put channels on a factor that turns out to be fixed."""
    fixed, needed = dict(rigid.factors), trace.needed()
    while True:
        flow, count = Flow(fixed, needed), len(fixed)
        for step in trace.steps:
            (rule_for(step.op) or movement.unknown)(flow, step)
        for value in trace.returned:
            if value not in flow.stacked:
                flow.axes(value)
        if len(fixed) == count:  # or else a tie may be only the result of a wrong factor
            if not flow.tied:
                break
            fixed |= flow.tied
    for value, reason in rigid.values.items():
        flow.pin_all([value], reason)
    return flow


def _balance_attention(model: nn.Module, flow: Flow) -> None:
    held: Mapping[int, list[Any]] = flow.held
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention) and id(module.out_proj.weight) in held:
            packed = module.in_proj_weight
            queries = module.q_proj_weight if packed is None else packed
            parts = [held[id(queries)][1], *held[id(module.out_proj.weight)]]
            if module.embed_dim > 1:
                reason = f"the heads of {name or 'the model'} must add up to its width"
                flow.balances.append(Balance(parts, reason))

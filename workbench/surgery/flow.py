"""Labels for the indices along each dimension of each tensor, and what the rules learn of them.

Indices that must go, or move, together are joined into one channel, by union-find.

    Conv2d(_, 2, 3) gives   a b          `flatten` of 2x2 maps gives   a a a a b b b b
    Linear(8, _) takes      p q r s t u v w                  and so    a = p..s, b = t..w
"""

import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from workbench.surgery.trace import Step, Value

Labels = np.ndarray
Axis = Labels | None  # None for a dimension whose size cannot change
Factor = tuple[Step, int]  # one of the dimensions into which a reshape splits another


@dataclass(frozen=True)
class Producer:
    """A weight whose slices make channels. `labels` broadcasts to its shape."""

    weight: Tensor
    labels: Labels
    outputs: Labels  # in the order of the layer's outputs
    step: Step
    depthwise: bool = False  # it only filters channels that another layer made
    biases: tuple[Tensor, ...] = ()  # a recurrent layer's, which would keep a unit moving


@dataclass(frozen=True)
class Consumer:
    """A product that sums over channels. The strings name the step's arguments."""

    step: Step
    input: str
    labels: Labels
    weight: Value
    bias: Value | None
    transposed: bool = False  # the weight is (in, out)


@dataclass(frozen=True)
class Balance:
    """Parts that must keep equal sizes, and that no channel may leave."""

    parts: list[Labels]
    reason: str


def sliced(step: Step) -> range:
    given = step.arguments
    whole = range(step.inputs[0].shape[given["dim"]])
    return whole[given["start"] : given["end"] : given["step"]]


@dataclass
class Flow:
    fixed: dict[Factor, str]  # factors that cannot carry channels, and why; this pass adds to it
    needed: set[Step]
    tied: dict[Factor, str] = field(default_factory=dict)  # to a size that this pass found fixed
    held: dict[int, list[Axis]] = field(default_factory=dict)  # by id of parameter or buffer
    grouped: dict[int, Labels] = field(default_factory=dict)  # dimension 1, as (groups, size)
    stacked: dict[Value, list[Labels]] = field(default_factory=dict)  # an RNN's last states
    views: dict[Value, Value] = field(default_factory=dict)  # to the parameter that each shows
    uniform: set[Value] = field(default_factory=set)  # filled with one number
    squares: set[Value] = field(default_factory=set)
    factors: dict[int, Factor] = field(default_factory=dict)  # by id of the labels
    producers: list[Producer] = field(default_factory=list)
    consumers: list[Consumer] = field(default_factory=list)
    balances: list[Balance] = field(default_factory=list)
    norms: list[tuple[Step, list[Axis]]] = field(default_factory=list)  # with what each covers
    pins: list[tuple[Labels, str]] = field(default_factory=list)
    known: dict[Value, list[Axis]] = field(default_factory=dict)
    _parent: Labels = field(default_factory=lambda: np.arange(0))
    _produced: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))

    @functools.cached_property
    def slices(self) -> dict[tuple[Value, int], set[range]]:
        """The parts that the model takes of each tensor, along each dimension."""
        found = defaultdict(set)
        for step in (own for own in self.needed if own.name == "slice"):
            x = step.inputs[0]
            found[x, step.arguments["dim"] % len(x.shape)].add(sliced(step))
        return dict(found)

    def fresh(self, size: int) -> Any:
        if size <= 1:
            return None
        labels = np.arange(len(self._parent), len(self._parent) + size)
        self._parent = np.concatenate([self._parent, labels])
        self._produced = np.concatenate([self._produced, np.zeros(size, bool)])
        return labels

    def solid(self, axis: Axis, size: int, reason: str) -> Labels:
        """Labels even for a dimension that has none, to lay beside others."""
        if axis is None:
            axis = self.fresh(max(2, size))[:size]
            self.pins.append((axis, reason))
        return axis

    def axes(self, value: Value) -> list[Axis]:
        if value not in self.known:
            own = [None if value.held is None else self.fresh(size) for size in value.shape]
            self.known[value] = own
            if value.held is not None:
                self.held[id(value.held)] = own
        if value in self.stacked:  # used whole, so its layers must agree unit by unit
            first, *others = self.stacked.pop(value)
            for other in others:
                self._union(first, other)
        return list(self.known[value])

    def give(self, value: Value, axes: list[Axis]) -> None:
        pairs = zip(axes, value.shape, strict=True)
        self.known[value] = [axis if size > 1 else None for axis, size in pairs]

    def source(self, value: Value) -> Value | None:
        """The parameter that this is, or is a transpose or a part of."""
        return value if value.held is not None else self.views.get(value)

    def join(self, step: Step, *axes: Axis) -> Axis:
        """Index by index. Returns labels that stand for all of them."""
        labelled = [axis for axis in axes if axis is not None]
        if not labelled or len(labelled) < len(axes):
            for axis in labelled:
                self._pin(axis, f"{step} ties them to an input, or another fixed size", self.tied)
            return None
        for axis in labelled[1:]:
            self._union(labelled[0], axis)
        return labelled[0]

    def pin(self, axis: Axis, reason: str) -> None:
        if axis is not None:
            self._pin(axis, reason, self.fixed)

    def pin_all(self, values: list[Value], reason: str) -> None:
        for value in values:
            for axis in self.axes(value):
                self.pin(axis, reason)

    def produce(self, producer: Producer) -> None:
        self.producers.append(producer)
        self._produced[self.find(producer.labels)] = True

    def is_produced(self, axis: Labels) -> bool:
        return bool(self._produced[self.find(axis)].any())

    def find(self, labels: Labels) -> Labels:
        roots = self._parent[labels]
        while not np.array_equal(above := self._parent[roots], roots):
            roots = self._parent[labels] = above
        return roots

    def roots(self) -> Labels:
        return self.find(np.arange(len(self._parent)))

    def _pin(self, axis: Labels, reason: str, factors: dict[Factor, str]) -> None:
        self.pins.append((axis, reason))
        if id(axis) in self.factors:
            factors.setdefault(self.factors[id(axis)], reason)

    def _union(self, a: Labels, b: Labels) -> None:
        """Several pairs may compete for one root, so it can take a few rounds."""
        while a is not b and not np.array_equal(a := self.find(a), b := self.find(b)):
            low, high = np.minimum(a, b).ravel(), np.maximum(a, b).ravel()
            np.minimum.at(self._parent, high, low)
            self._produced[self.find(low[self._produced[high]])] = True

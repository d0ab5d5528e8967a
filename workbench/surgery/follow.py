"""Runs a model that has been cut, and has the sizes in its own code follow.

Each step's shapes are known beforehand. At the first that differs, an attribute that held the old
size, such as `self.heads`, is given the new one. If none helps, the size is fixed by the code.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import nn

from workbench._errors import InputError
from workbench.surgery import movement, sizes
from workbench.surgery.edits import Edits
from workbench.surgery.graph import Graph, Rigid
from workbench.surgery.rules import rule_for
from workbench.surgery.sizes import Shape, Size
from workbench.surgery.trace import Example, Step, Trace, Value

# torch leaves these out where they would do nothing, so the nth call need not be the same one.
_ELIDED = ("clone", "alias", "slice", "_to_copy", "expand")


@dataclass(frozen=True)
class Follower:
    example: Example
    graph: Graph
    keep: np.ndarray

    def run(self, edits: Edits, rigid: Rigid) -> Trace | None:
        """The trace of the working model, or None once `rigid` says what more must stay."""
        trace = self.example.trace()
        while (place := self._misfit(trace)) is not None:
            if (further := self._repair(place, edits)) is None:
                self._give_up(place, trace, rigid)
                return None
            trace = further
        return trace

    def shape(self, value: Value) -> Shape:
        """What it should be after the cut."""
        axes = self.graph.flow.known.get(value, [None] * len(value.shape))
        pairs = zip(axes, value.shape, strict=True)
        return tuple(n if a is None else int(self.keep[self.graph.of(a)].sum()) for a, n in pairs)

    def _misfit(self, trace: Trace) -> int | None:
        """Where in the first trace this one goes wrong, if it does."""
        steps = self.graph.trace.steps
        places, reached = {step.key: place for place, step in enumerate(steps)}, 0
        for step in trace.steps:
            if (place := places.get(step.key)) is not None and step.name not in _ELIDED:
                if not self._agree(steps[place], step):
                    return place
                reached = place + 1
        shapes = [value.shape for value in trace.returned]
        if trace.error is None and shapes == list(map(self.shape, self.graph.trace.returned)):
            return None
        return min(reached, len(steps) - 1)

    def _agree(self, old: Step, new: Step) -> bool:
        if list(map(self.shape, old.outputs)) != [value.shape for value in new.outputs]:
            return False
        return _numbers(old) == _numbers(new)

    def _repair(self, place: int, edits: Edits) -> Trace | None:
        each = list(self._suspects(self.graph.trace.steps[place]))
        for attempt in [*([one] for one in each), *[each] * (len(each) > 1)]:
            with Edits() as trial:
                for module, name, size in attempt:
                    trial.set_size(module, name, size)
                trace = self.example.trace()
                if (misfit := self._misfit(trace)) is None or misfit > place:
                    edits.push(trial.pop_all())
                    return trace
        return None

    def _suspects(self, step: Step) -> Iterator[tuple[nn.Module, str, Size]]:
        """In the step's module and those around it, the sizes that this step has seen change."""
        changes = {
            old: new
            for value in (*step.inputs, *step.outputs)
            for old, new in zip(value.shape, self.shape(value), strict=True)
            if old != new
        }
        path = step.key[0].split(".")
        for depth in range(len(path), -1, -1):
            module = self.graph.model.get_submodule(".".join(path[:depth]))
            if sizes.shapes_for(module, {}):
                continue  # a stock layer, whose sizes are those of its tensors
            for name, old in sizes.sizes_of(module).items():
                new = (
                    changes.get(old, old)
                    if isinstance(old, int)
                    else tuple(changes.get(n, n) for n in old)
                )
                if new != old:
                    yield module, name, new

    def _give_up(self, place: int, trace: Trace, rigid: Rigid) -> None:
        """Blames the latest step that ran and has seen a size change."""
        steps = self.graph.trace.steps
        ran = any(step.key == steps[place].key for step in trace.steps)
        for step in reversed(steps[: place + ran]):
            reason = f"the model's code fixes their number, at {step}"
            for value in (*step.outputs, *step.inputs):
                if self.shape(value) != value.shape:
                    factors = [own for own in self.graph.flow.factors.values() if own[0] is step]
                    rigid.factors.update(dict.fromkeys(factors, reason))
                    if not factors:
                        rigid.values[value] = reason
                    return
        raise InputError(
            "the model does not take the same steps twice on example_inputs, so its channels "
            "cannot be followed."
        ) from trace.error


def _numbers(step: Step) -> list[str]:
    """Those that are no sizes. If one changes, as in `x / x.shape[-1]`, so does the function."""
    kinds = int | float if rule_for(step.op) is movement.pointwise else float
    return [repr(value) for value in step.arguments.values() if isinstance(value, kinds)]

"""Runs a model on its example inputs, and records each operator with the tensors that it joins.

In inference mode torch hands a dispatch mode its operators whole (`linear`, `lstm`, `layer_norm`),
each under one schema however the model spelt the call. One that has no rule is taken apart.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from workbench._internals.torch import (
    TorchDispatchMode,
    buffer_table,
    schema,
    tree_leaves,
    tree_map_only,
)
from workbench.nn.modules.accelerated import as_stock
from workbench.surgery.sizes import Shape


@dataclass(eq=False)
class Value:
    """A tensor at one moment. `held` is the tensor itself, if it is a parameter or a buffer."""

    shape: Shape
    held: Tensor | None = None


@dataclass(eq=False)
class Step:
    key: tuple[str, Any, int]  # the module's name, the operator, and which of its calls this is
    module: nn.Module  # the innermost that was running
    called: str  # what the model called, of which the operator may be a part
    arguments: dict[str, Any]  # by the schema's names, with a Value for each tensor
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)

    @property
    def op(self) -> Any:
        return self.key[1]

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__

    def __str__(self) -> str:
        return f"`{self.called}` in {self.key[0] or 'the model'}"


@dataclass
class Trace:
    steps: list[Step] = field(default_factory=list)
    returned: list[Value] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)  # what evaluation returned
    error: Exception | None = None  # what the model raised after these steps

    def needed(self) -> set[Step]:
        """The steps that bear on what the model returns, or that have some other effect."""
        values, steps = set(self.returned), set()
        for step in reversed(self.steps):
            if schema(step.op).is_mutable or not step.outputs or values.intersection(step.outputs):
                values.update(step.inputs)
                steps.add(step)
        return steps


Watcher = Callable[[Step, dict[str, Any]], None]  # gets the arguments with their real tensors


@dataclass(frozen=True)
class Example:
    """A model with its inputs. With `training_too`, a second pass takes the branches that the
    model's own code takes in training, while torch's modules stay in evaluation."""

    model: nn.Module
    inputs: Any
    has_rule: Callable[[Any], bool]
    training_too: bool = False

    def trace(self, watcher: Watcher | None = None) -> Trace:
        """Leaves the model, its inputs and the random state as they were."""
        recorder = _Recorder(self.model, self.has_rule, watcher)
        trace = recorder.trace
        with _evaluating(self.model), recorder.following_modules():
            try:
                trace.results = self._run(recorder)
                if self.training_too:
                    recorder.watcher = None
                    for module in self.model.modules():
                        module.training = not type(module).__module__.startswith("torch.")
                    self._run(recorder)
            except Exception as error:  # the model's own code may raise anything
                trace.error = error
        return trace

    def _run(self, recorder: "_Recorder") -> list[Tensor]:
        inputs = dict(self.inputs) if isinstance(self.inputs, Mapping) else self.inputs
        inputs = tree_map_only(Tensor, _plain_copy, inputs)
        spread = type(inputs) in (tuple, list)  # a PackedSequence is a tuple too
        with recorder:
            if isinstance(inputs, dict):
                output = self.model(**inputs)
            else:
                output = self.model(*inputs) if spread else self.model(inputs)
        tensors = list(_tensors_in(output, set()))
        recorder.trace.returned += map(recorder.value, tensors)
        return [tensor.clone() for tensor in tensors]


class _Recorder(TorchDispatchMode):
    def __init__(
        self, model: nn.Module, has_rule: Callable[[Any], bool], watcher: Watcher | None
    ) -> None:
        super().__init__()
        self.trace, self.watcher, self._has_rule = Trace(), watcher, has_rule
        self._names = {module: name for name, module in model.named_modules()}
        self._running, self._calls = [model], Counter[tuple[str, Any]]()
        self._called: list[str] = []
        self._values = WeakTensorKeyDictionary()
        for tensor in (*model.parameters(), *model.buffers()):
            self._values[tensor] = Value(tuple(tensor.shape), tensor)

    def value(self, tensor: Tensor) -> Value:
        return self._values.setdefault(tensor, Value(tuple(tensor.shape)))

    @contextlib.contextmanager
    def following_modules(self) -> Iterator[None]:
        def leave(*_: Any) -> None:
            self._running.pop()

        with contextlib.ExitStack() as hooks:
            for module in self._names:
                enter = module.register_forward_pre_hook(lambda own, _: self._running.append(own))
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._called.append(op.overloadpacket.__name__)
        try:
            if not self._has_rule(op):
                with self:
                    if (result := op.decompose(*args, **kwargs or {})) is not NotImplemented:
                        return result
            return self._record(op, args, kwargs or {})
        finally:
            self._called.pop()

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        defaults = {own.name: own.default_value for own in schema(op).arguments}
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        arguments = tree_map_only(Tensor, self.value, given)
        inputs = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Value)]
        module = self._running[-1]
        place = self._names[module], op
        self._calls[place] += 1
        step = Step((*place, self._calls[place]), module, self._called[0], arguments, inputs)
        self.trace.steps.append(step)
        if self.watcher is not None:
            self.watcher(step, given)
        result = op(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                self._values[tensor] = Value(tuple(tensor.shape))
                step.outputs.append(self._values[tensor])
        return result


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Whatever a module stores as it runs is dropped, since training could not use it."""
    gpus = sorted({p.device.index for p in model.parameters() if p.is_cuda})
    with contextlib.ExitStack() as stack:
        for manager in (as_stock(model), torch.random.fork_rng(gpus), torch.inference_mode()):
            stack.enter_context(manager)
        for kind in ("cpu", "cuda") if gpus else ("cpu",):
            stack.enter_context(torch.autocast(kind, enabled=False))
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        for buffer in model.buffers():
            stack.callback(buffer.data.copy_, buffer.clone())
        for module in model.modules():
            for table in (vars(module), buffer_table(module)):
                stack.callback(table.update, dict(table))
                stack.callback(table.clear)
            module.training = False
        yield


def _plain_copy(tensor: Tensor) -> Tensor:
    """A subclass wraps each result in a new object, which no recorded operator has made."""
    return (tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)).clone()


def _tensors_in(output: Any, seen: set[int]) -> Iterator[Tensor]:
    """Also inside dataclasses, caches and distributions."""
    if isinstance(output, Tensor):
        yield output
    elif id(output) not in seen and not callable(output):
        seen.add(id(output))
        if not isinstance(output, Mapping | tuple | list):
            output = getattr(output, "__dict__", ())
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors_in(item, seen)

"""Chooses the back end of a call and plans its slices. `auto` chooses by timing a rehearsal."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench import backends
from workbench.backends.convolver import STOCK, Convolver, Layout, stock_gradients
from workbench.backends.cpu import CpuBackend
from workbench.backends.cuda import choice
from workbench.backends.cuda.lowered import Lowered
from workbench.backends.cuda.tensor_cores import ELEMENTS, TensorCoreBackend
from workbench.backends.cuda.tuning import size_class
from workbench.backends.dense import has_matrix_units
from workbench.native.problem import Problem
from workbench.nn import _plan, _sliced
from workbench.nn._job import Backward, Job, empty, memory_format
from workbench.nn._slicing import share_in_bytes
from workbench.nn._spec import Spec

Choices = dict[str, tuple[str, str | None]]  # for each kind of call, the back end and why

_LEAST_WORK = 4_000_000  # multiplications; a smaller dense product is over before ours has begun
_MOST_TIMED_TOKENS = 4096  # beyond these, both times grow in proportion
_MOST_COST = 0.9
_LEAST_GAIN = 1.03


class Call(NamedTuple):
    """What is wanted of a call, beyond its output."""

    of_input: bool
    of_weight: bool
    sampled: bool = False
    estimated: bool = False
    packed_once: bool = False

    @property
    def training(self) -> bool:
        return self.of_input or self.of_weight


def prepare(
    x: Tensor, weight: Tensor, spec: Spec, call: Call, rule: Backward, choices: Choices
) -> Job:
    """`choices` are the layer's earlier ones. They hold, and a new one is added."""
    if spec.share is not None:
        spec = spec._replace(budget=share_in_bytes(spec.share, weight.device))
    p = spec.problem(x.shape, weight.shape)
    backend = backends.resolve(spec.backend, weight.device)
    plan = functools.partial(_planned, p, spec, x, weight)
    auto = spec.backend == "auto"
    if reason := backend.objection(weight) or (auto and backend.why_slower(weight, p.groups)):
        return plan(STOCK, reason)
    if isinstance(backend, TensorCoreBackend):
        return _on_gpu(plan, spec, backend, x, weight, call, choices)
    if not isinstance(backend, CpuBackend):
        return plan(backend.convolver)
    casts = (weight.dtype, x.dtype) == (torch.float32, torch.bfloat16) and not spec.slices
    convolver = backend.autocast_convolver if casts else backend.convolver
    if not auto:
        return plan(convolver)
    if p.tokens * weight.numel() < _LEAST_WORK:
        return plan(STOCK, f"dense is faster at {p.tokens} tokens")
    job = plan(convolver)
    if (key := _key(job, x, weight, call)) not in choices:
        choices[key] = _time_on_cpu(job, backend, key, x, weight, call, rule)
    name, note = choices[key]
    return dataclasses.replace(job, note=note) if name == backend.name else plan(STOCK, note)


def _planned(
    p: Problem, spec: Spec, x: Tensor, weight: Tensor, convolver: Convolver, note: Any = None
) -> Job:
    if not spec.slices:
        return Job(spec, p, convolver, note=note)
    layout = Layout(x.dtype, x.is_contiguous() and weight.is_contiguous())
    scratch = functools.cache(functools.partial(_sliced.scratch, convolver, p, spec, layout))
    plan = _plan.make_plan(p, spec, scratch)
    return Job(spec, p, convolver, plan, scratch(plan), note)


def _timed_part(job: Job) -> Problem:
    """One slice at most, so that timing keeps to the budget too."""
    part = _plan.largest_slice(job.problem, job.spec, job.plan)
    most = max(1, _MOST_TIMED_TOKENS * part.batch // part.tokens)
    return part._replace(batch=min(part.batch, most))


def _key(job: Job, x: Tensor, weight: Tensor, call: Call) -> str:
    """Ragged batches, and sparse activations of ragged length, share one."""
    p = _timed_part(job)
    sizes = p._replace(batch=size_class(p.batch), outputs=size_class(p.outputs))
    kind = x.device.type, x.dtype, memory_format(x, weight), job.spec.transposed, job.spec.rule
    return " ".join(map(str, (*sizes, *kind, *map(int, call))))


def _rehearsal(
    job: Job, convolver: Convolver, x: Tensor, weight: Tensor, call: Call, rule: Backward
) -> Callable[[], object]:
    p, transposed = _timed_part(job), job.spec.transposed
    none = (0,) * len(p.kernel)
    trial = Job(Spec(*job.spec[:2], transposed=transposed, before=none, after=none), p, convolver)

    def part(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (p.groups, -1))[:, : p.outputs, : p.inputs].flatten(0, 1)

    shapes = (p.output_shape, p.input_shape) if transposed else (p.input_shape, p.output_shape)
    given, dy = (empty(shape, x, memory_format(x, weight)).fill_(1) for shape in shapes)
    own = part(weight.detach())
    kept, mask = (None if t is None else part(t) for t in (rule.kept, rule.mask))
    rule = Backward(kept, mask, rule.seed)
    if call.packed_once:
        own = trial.taken(own, given)
        return functools.partial(
            trial.fixed_output, convolver.fixed(own, transposed), given, own, None
        )

    unruled = job.is_direct and rule.mask is rule.seed is None and not transposed
    at_once = convolver is STOCK and unruled and p.kernel and call.of_input and call.of_weight

    def work() -> None:
        taken = trial.taken(own, given)
        trial.output(given, taken, None)
        if at_once:
            stock_gradients(p, dy, given, taken)[1].to(own.dtype)
            return
        if call.of_input:
            trial.input_gradient(dy, given, taken, rule)
        if call.of_weight:
            trial.weight_gradient(dy, given, taken, rule).to(own.dtype)

    return work


def _time_on_cpu(
    job: Job, backend: CpuBackend, key: str, x: Tensor, weight: Tensor, call: Call, rule: Backward
) -> tuple[str, str]:
    cost = backend.kernels.cost(weight.detach().flatten(1))
    if cost > _MOST_COST:
        return STOCK.name, "dense is faster at this sparsity"

    def works() -> Any:
        return [_rehearsal(job, own, x, weight, call, rule) for own in (STOCK, job.convolver)]

    with torch.no_grad():
        kind = f"{key}, {weight.dtype} weight, cost {round(2 * math.log2(cost + 1e-3))}"
        gain, noisy = backend.timings.race(kind, works)
    note = f"timed against dense at {job.problem.tokens} tokens, {backend.name} {gain:.2f}x"
    note += " on a busy machine" * noisy
    if gain >= _LEAST_GAIN:
        return backend.name, note
    why = ", since dense runs on the matrix units (AMX)" * has_matrix_units(x.dtype)
    return STOCK.name, note + why


def _on_gpu(
    plan: Callable[..., Job],
    spec: Spec,
    backend: TensorCoreBackend,
    x: Tensor,
    weight: Tensor,
    call: Call,
    choices: Choices,
) -> Job:
    def lowered(products: Any, trusted: bool = True) -> Convolver:
        if not isinstance(products, TensorCoreBackend):
            return STOCK
        return Lowered(products, spec.rule, spec.transposed, trusted, call.training)

    job, chooser = (
        plan(lowered(backend if x.dtype in ELEMENTS else None)),
        choice.for_device(x.device),
    )
    rule = Backward(seed=torch.tensor(0, device="cpu") if call.estimated else None)

    def work_of(products: Any) -> Callable[[], object]:
        return _rehearsal(job, lowered(products), x, weight, call, rule)

    key = _key(job, x, weight, call)
    verdict = chooser.for_layer(spec.backend, key, job.problem, x.dtype, work_of, choices.get(key))
    if spec.backend == "auto":
        choices[key] = verdict.products.name, verdict.note
    convolver = lowered(verdict.products, not backend.worth_waiting_for(weight))
    return dataclasses.replace(job, convolver=convolver, note=verdict.note)

"""Chooses the back end of a call and plans its slices. `auto` chooses by timing a rehearsal."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench import backends
from workbench.backends.cpu import CpuBackend
from workbench.backends.cuda import choice
from workbench.backends.cuda.lowered import Lowered
from workbench.backends.cuda.race import Course, Noise, Work
from workbench.backends.cuda.tensor_cores import ELEMENTS, GpuBackend, TensorCoreBackend, is_tended
from workbench.backends.cuda.tuning import size_class
from workbench.backends.dense import has_matrix_units
from workbench.backends.layer_kernels import STOCK, LayerKernels, Layout
from workbench.backends.triton.block import BlockBackend
from workbench.native.conv_shape import ConvShape
from workbench.nn.dispatch.prepared import Backward, PreparedOp, memory_format
from workbench.nn.dispatch.rehearsal import GradFlags, Rehearsal
from workbench.nn.ops.arguments import OpArgs
from workbench.nn.slicing import plan as _plan
from workbench.nn.slicing import products as _sliced
from workbench.nn.slicing.request import share_in_bytes

Choices = dict[str, tuple[str, str | None]]  # for each kind of call, the back end and why

_LEAST_WORK = 4_000_000  # multiplications; a smaller dense product is over before ours has begun
_MOST_TIMED_TOKENS = 4096  # on a CPU; beyond these, both times grow in proportion
_MOST_COST = 0.9
_LEAST_GAIN = 1.03
UNKNOWN_KIND = ""  # of a weight inside a compiled graph, where no Link says how dense it is


def prepare(
    x: Tensor,
    weight: Tensor,
    spec: OpArgs,
    call: GradFlags,
    rule: Backward,
    choices: Choices,
    kind: str = UNKNOWN_KIND,
) -> PreparedOp:
    """`choices` are the layer's earlier ones, for its `kind`. They hold, and a new one is added."""
    if spec.share is not None:
        spec = spec._replace(budget=share_in_bytes(spec.share, weight.device))
    p = spec.problem(x.shape, weight.shape)
    backend = backends.resolve(spec.backend, weight.device, spec.rule)
    plan = functools.partial(_planned, p, spec, x, weight)
    auto = spec.backend == "auto"
    if reason := backend.objection(weight) or (auto and backend.why_slower(weight, p.groups)):
        return plan(STOCK, reason)
    if isinstance(backend, GpuBackend):
        return _on_gpu(plan, spec, backend, x, weight, call, rule, choices, kind)
    if not isinstance(backend, CpuBackend):
        return plan(backend.layer_kernels)
    casts = (weight.dtype, x.dtype) == (torch.float32, torch.bfloat16) and not spec.slices
    layer_kernels = backend.autocast_convolver if casts else backend.layer_kernels
    if not auto:
        return plan(layer_kernels)
    if p.tokens * weight.numel() < _LEAST_WORK:
        return plan(STOCK, f"dense is faster at {p.tokens} tokens")
    job = plan(layer_kernels)
    if (key := _key(job, _timed_part(job), x, weight, call)) not in choices:
        choices[key] = _time_on_cpu(job, backend, key, x, weight, call, rule)
    name, note = choices[key]
    return dataclasses.replace(job, note=note) if name == backend.name else plan(STOCK, note)


def _planned(
    p: ConvShape,
    spec: OpArgs,
    x: Tensor,
    weight: Tensor,
    layer_kernels: LayerKernels,
    note: Any = None,
) -> PreparedOp:
    if not spec.slices:
        return PreparedOp(spec, p, layer_kernels, note=note)
    layout = Layout(x.dtype, x.is_contiguous() and weight.is_contiguous())
    scratch = functools.cache(functools.partial(_sliced.scratch, layer_kernels, p, spec, layout))
    plan = _plan.make_plan(p, spec, scratch)
    return PreparedOp(spec, p, layer_kernels, plan, scratch(plan), note)


def _timed_part(job: PreparedOp) -> ConvShape:
    """One slice at most, so that timing keeps to the budget too."""
    part = _plan.largest_slice(job.problem, job.spec, job.plan)
    most = max(1, _MOST_TIMED_TOKENS * part.batch // part.tokens)
    return part._replace(batch=min(part.batch, most))


def _key(job: PreparedOp, p: ConvShape, x: Tensor, weight: Tensor, call: GradFlags) -> str:
    """Ragged batches, and sparse activations of ragged length, share one."""
    sizes = p._replace(batch=size_class(p.batch), outputs=size_class(p.outputs))
    kind = x.device.type, x.dtype, memory_format(x, weight), job.spec.transposed, job.spec.rule
    return " ".join(map(str, (*sizes, *kind, *map(int, call))))


def _time_on_cpu(
    job: PreparedOp,
    backend: CpuBackend,
    key: str,
    x: Tensor,
    weight: Tensor,
    call: GradFlags,
    rule: Backward,
) -> tuple[str, str]:
    cost = backend.kernels.cost(weight.detach().flatten(1))
    if cost > _MOST_COST:
        return STOCK.name, "dense is faster at this sparsity"

    def works() -> Any:
        rehearsal = Rehearsal(job, _timed_part(job), x, weight, call, rule, lambda t: t.fill_(1))
        return [rehearsal.on(own) for own in (STOCK, job.layer_kernels)]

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
    plan: Callable[..., PreparedOp],
    spec: OpArgs,
    backend: GpuBackend,
    x: Tensor,
    weight: Tensor,
    call: GradFlags,
    rule: Backward,
    choices: Choices,
    kind: str,
) -> PreparedOp:
    def convolver_of(products: Any, trusted: bool = True) -> LayerKernels:
        if isinstance(products, BlockBackend):
            wide = weight.dtype == torch.float32 and not spec.slices
            return products.convolver_for(spec.rule, wide)
        if isinstance(products, TensorCoreBackend):
            return Lowered(products, spec.rule, spec.transposed, trusted, call.training)
        return STOCK

    job = plan(convolver_of(backend if x.dtype in ELEMENTS else None))
    # All the tokens are timed, since the cost of the launches does not grow with them.
    part, blocks = (
        _plan.largest_slice(job.problem, spec, job.plan),
        isinstance(backend, BlockBackend),
    )

    def course() -> Course:
        noise = Noise(x.device)
        trial = noise.with_zeros_of(weight) if blocks else noise.two_of_four(weight)
        rehearsal = Rehearsal(job, part, x, trial, call, rule, noise.fill)

        def work_on(products: Any) -> Work:
            layer_kernels = convolver_of(products, is_tended(weight))
            is_stock = layer_kernels is STOCK and rehearsal.can_be_stock
            return rehearsal.stock if is_stock else rehearsal.on(layer_kernels)

        return Course(work_on, rehearsal.as_read)

    key, density = _key(job, part, x, weight, call), kind if blocks else None
    verdict = choice.for_device(x.device).for_layer(
        spec.backend, spec.rule, key, density, job.problem, x.dtype, course, choices.get(key)
    )
    if spec.backend == "auto":
        choices[key] = verdict.products.name, verdict.note
    waits = isinstance(backend, TensorCoreBackend) and backend.worth_waiting_for(weight)
    layer_kernels = convolver_of(verdict.products, not waits)
    return dataclasses.replace(job, layer_kernels=layer_kernels, note=verdict.note)

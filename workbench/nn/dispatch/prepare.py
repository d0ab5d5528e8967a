"""Chooses the back end of a call and plans its slices. `auto` chooses by timing a rehearsal."""

import dataclasses
import functools
import math
from dataclasses import dataclass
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
from workbench.nn.arguments import Backward, OpArgs
from workbench.nn.dispatch.prepared import PreparedOp, memory_format
from workbench.nn.dispatch.rehearsal import Rehearsal
from workbench.nn.slicing.plan import largest_slice, make_plan
from workbench.nn.slicing.products import scratch_bytes
from workbench.nn.slicing.request import share_in_bytes

Choices = dict[str, tuple[str, str | None]]  # for each kind of call, the back end and why

_LEAST_WORK = 4_000_000  # multiplications; a smaller dense product is over before ours has begun
_MOST_TIMED_TOKENS = 4096  # on a CPU; beyond these, both times grow in proportion
_MOST_COST = 0.9
_LEAST_GAIN = 1.03
UNKNOWN_KIND = ""  # of a weight inside a compiled graph, where no cache says how dense it is


def prepare(
    x: Tensor,
    weight: Tensor,
    args: OpArgs,
    backward: Backward,
    packed_once: bool,
    choices: Choices,
    kind: str = UNKNOWN_KIND,
) -> PreparedOp:
    """`choices` are the layer's earlier ones, for its `kind`. They hold, and a new one is added."""
    if args.share is not None:
        args = args._replace(budget=share_in_bytes(args.share, weight.device))
    shape = args.conv_shape(x.shape, weight.shape)
    chooser = _Chooser(x, weight, args, shape, backward, packed_once, choices)
    backend, auto = backends.resolve(args.backend, weight.device, args.rule), args.backend == "auto"
    if reason := backend.objection(weight) or (auto and backend.why_slower(weight, shape.groups)):
        return chooser.planned(STOCK, reason)
    if isinstance(backend, GpuBackend):
        return chooser.on_gpu(backend, kind)
    if isinstance(backend, CpuBackend):
        return chooser.on_cpu(backend)
    return chooser.planned(backend.layer_kernels)


@dataclass
class _Chooser:
    x: Tensor
    weight: Tensor
    args: OpArgs
    shape: ConvShape
    backward: Backward
    packed_once: bool
    choices: Choices

    def planned(self, kernels: LayerKernels, note: str | None = None) -> PreparedOp:
        args, shape = self.args, self.shape
        if not args.slices:
            return PreparedOp(args, shape, kernels, note=note)
        layout = Layout(self.x.dtype, self.x.is_contiguous() and self.weight.is_contiguous())
        scratch = functools.cache(functools.partial(scratch_bytes, kernels, shape, args, layout))
        plan = make_plan(shape, args, scratch)
        return PreparedOp(args, shape, kernels, plan, scratch(plan), note)

    def on_cpu(self, backend: CpuBackend) -> PreparedOp:
        casts = (self.weight.dtype, self.x.dtype) == (torch.float32, torch.bfloat16)
        casts = casts and not self.args.slices
        kernels = backend.autocast_kernels if casts else backend.layer_kernels
        if self.args.backend != "auto":
            return self.planned(kernels)
        if self.shape.tokens * self.weight.numel() < _LEAST_WORK:
            return self.planned(STOCK, f"dense is faster at {self.shape.tokens} tokens")
        op = self.planned(kernels)
        part = largest_slice(op.shape, op.args, op.plan)  # so that timing keeps to the budget too
        most = max(1, _MOST_TIMED_TOKENS * part.batch // part.tokens)
        part = part._replace(batch=min(part.batch, most))
        if (key := self._key(part)) not in self.choices:
            self.choices[key] = self._time_on_cpu(backend, op, part, key)
        name, op.note = self.choices[key]
        return op if name == backend.name else self.planned(STOCK, op.note)

    def _time_on_cpu(
        self, backend: CpuBackend, op: PreparedOp, part: ConvShape, key: str
    ) -> tuple[str, str]:
        cost = backend.kernels.cost(self.weight.detach().flatten(1))
        if cost > _MOST_COST:
            return STOCK.name, "dense is faster at this sparsity"

        def works() -> Any:
            call = self.x, self.weight, self.backward, self.packed_once
            rehearsal = Rehearsal(op, part, *call, lambda tensor: tensor.fill_(1))
            return rehearsal.on(STOCK), rehearsal.on(op.kernels)

        with torch.no_grad():
            kind = f"{key}, {self.weight.dtype} weight, cost {round(2 * math.log2(cost + 1e-3))}"
            gain, noisy = backend.timings.race(kind, works)
        note = f"timed against dense at {op.shape.tokens} tokens, {backend.name} {gain:.2f}x"
        note += " on a busy machine" * noisy
        if gain >= _LEAST_GAIN:
            return backend.name, note
        why = ", since dense runs on the matrix units (AMX)" * has_matrix_units(self.x.dtype)
        return STOCK.name, note + why

    def on_gpu(self, backend: GpuBackend, kind: str) -> PreparedOp:
        x, weight, args, blocks = self.x, self.weight, self.args, isinstance(backend, BlockBackend)
        op = self.planned(self._kernels_of(backend) if x.dtype in ELEMENTS else STOCK)
        # All the tokens are timed, since the cost of the launches does not grow with them.
        part = largest_slice(op.shape, args, op.plan)

        def course() -> Course:
            noise = Noise(x.device)
            trial = noise.with_zeros_of(weight) if blocks else noise.two_of_four(weight)
            rehearsal = Rehearsal(op, part, x, trial, self.backward, self.packed_once, noise.fill)

            def work_on(products: Any) -> Work:
                kernels = self._kernels_of(products, is_tended(weight))
                is_stock = kernels is STOCK and rehearsal.can_be_stock
                return rehearsal.stock if is_stock else rehearsal.on(kernels)

            return Course(work_on, rehearsal.as_read)

        key, density = self._key(part), kind if blocks else None
        verdict = choice.for_device(x.device).for_layer(
            args.backend, args.rule, key, density, op.shape, x.dtype, course, self.choices.get(key)
        )
        if args.backend == "auto":
            self.choices[key] = verdict.products.name, verdict.note
        waits = isinstance(backend, TensorCoreBackend) and backend.worth_waiting_for(weight)
        kernels = self._kernels_of(verdict.products, trusted=not waits)
        return dataclasses.replace(op, kernels=kernels, note=verdict.note)

    def _kernels_of(self, products: Any, trusted: bool = True) -> LayerKernels:
        args = self.args
        if isinstance(products, BlockBackend):
            wide = self.weight.dtype == torch.float32 and not args.slices
            return products.layer_kernels_for(args.rule, wide)
        if isinstance(products, TensorCoreBackend):
            return Lowered(products, args.rule, args.transposed, trusted, self.backward.training)
        return STOCK

    def _key(self, part: ConvShape) -> str:
        """Checkpoints hold it. Ragged batches share one, as do sparse inputs of ragged length."""
        x, args, flags = self.x, self.args, (*self.backward.flags(), self.packed_once)
        sizes = part._replace(batch=size_class(part.batch), outputs=size_class(part.outputs))
        kind = x.device.type, x.dtype, memory_format(x, self.weight), args.transposed, args.rule
        return " ".join(map(str, (*sizes, *kind, *map(int, flags))))

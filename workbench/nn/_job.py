"""One call of a layer, with its back end chosen and its slices planned."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from workbench import backends
from workbench.backends.convolver import STOCK, Convolver, Layout
from workbench.backends.cuda import choice
from workbench.backends.cuda.lowered import Lowered
from workbench.backends.cuda.tensor_cores import ELEMENTS, TensorCoreBackend
from workbench.native.problem import Problem
from workbench.nn import _plan, _sliced
from workbench.nn._modes import without_autocast
from workbench.nn._slicing import share_in_bytes
from workbench.nn._spec import Spec


@dataclass(frozen=True)
class Job:
    """Speaks of the layer's input and output, also where it is a transposed convolution."""

    spec: Spec
    problem: Problem
    convolver: Convolver
    plan: _plan.Plan = _plan.WHOLE
    scratch: int = 0  # reckoned only if slices were asked for
    note: str | None = None  # what timing on a GPU showed

    @property
    def is_direct(self) -> bool:
        return _sliced.is_direct(self.spec, self.plan)

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._across(self.spec.transposed, x, weight, bias, memory_format(x, weight))

    def input_gradient(self, dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return self._across(not self.spec.transposed, dy, weight, None, memory_format(x, weight))

    def weight_gradient(self, dy: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None) -> Tensor:
        dy, x = (x, dy) if self.spec.transposed else (dy, x)
        with without_autocast(x.device):
            if self.is_direct:
                dweight = self.convolver.weight_gradient(self.problem, dy, x, mask)
                return _laid_out(dweight, memory_format(weight))
            dweight = empty(self.problem.weight_shape, weight, memory_format(weight))
            self._slices().weight_gradient(dy, x, mask, dweight)
            return dweight

    def _across(
        self, back: bool, x: Tensor, weight: Tensor, bias: Tensor | None, form: torch.memory_format
    ) -> Tensor:
        p = self.problem
        with without_autocast(x.device):
            if self.is_direct:
                product = self.convolver.back if back else self.convolver.forward
                return _laid_out(product(p, x, weight, bias), form)
            result, slices = (
                empty(p.input_shape if back else p.output_shape, x, form),
                self._slices(),
            )
            (slices.back if back else slices.forward)(x, weight, bias, result)
            return result

    def _slices(self) -> _sliced.Sliced:
        return _sliced.Sliced(self.convolver, self.problem, self.spec, self.plan)


def memory_format(*tensors: Tensor) -> torch.memory_format:
    """torch's rule for a convolution's result: channels last if any operand is."""
    for tensor in tensors if tensors[0].ndim > 3 else ():
        if (form := suggest_memory_format(tensor)) != torch.contiguous_format:
            return form
    return torch.contiguous_format


def empty(shape: tuple[int, ...], like: Tensor, form: torch.memory_format) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=form)


def _laid_out(tensor: Tensor, form: torch.memory_format) -> Tensor:
    """With exactly the strides of `empty`. Never a view, which cannot be changed in place."""
    if form == torch.contiguous_format and not tensor._is_view() and 1 not in tensor.shape:
        return tensor.contiguous()
    result = empty(tuple(tensor.shape), tensor, form)
    return tensor.detach() if tensor.stride() == result.stride() else result.copy_(tensor)


def prepare(x: Tensor, weight: Tensor, spec: Spec, training: bool) -> Job:
    if spec.share is not None:
        spec = spec._replace(budget=share_in_bytes(spec.share, weight.device))
    p = spec.problem(x.shape, weight.shape)
    layout = Layout(x.dtype, x.is_contiguous() and weight.is_contiguous())
    backend = backends.resolve(spec.backend, weight.device)
    if backend.objection(weight) or (spec.backend == "auto" and backend.loses(p, weight)):
        return _planned(STOCK, p, spec, layout)
    if not isinstance(backend, TensorCoreBackend):
        return _planned(backend.convolver, p, spec, layout)

    def lowered(products: Any, trusted: bool) -> Convolver:
        if not isinstance(products, TensorCoreBackend):
            return STOCK
        return Lowered(products, spec.rule, spec.transposed, trusted, training)

    job = _planned(lowered(backend, True) if x.dtype in ELEMENTS else STOCK, p, spec, layout)
    part = _plan.largest_slice(p, spec, job.plan)
    form = memory_format(x, weight)

    def rehearse(products: Any) -> None:
        """One slice, so that timing keeps to the budget too."""
        shapes = part.input_shape, part.output_shape, part.weight_shape
        before, after, matrix = (empty(shape, x, form).zero_() for shape in shapes)
        convolver = lowered(products, True)
        if training or not spec.transposed:
            convolver.forward(part, before, matrix, None)
        if training or spec.transposed:
            convolver.back(part, after, matrix, None)

    kind = spec.rule, spec.transposed, training, form
    verdict = choice.for_device(weight.device).for_convolution(
        spec.backend, part, x.dtype, kind, rehearse
    )
    convolver = lowered(verdict.products, not backend.worth_waiting_for(weight))
    return Job(spec, p, convolver, job.plan, job.scratch, verdict.note)


def _planned(convolver: Convolver, p: Problem, spec: Spec, layout: Layout) -> Job:
    if not spec.slices:
        return Job(spec, p, convolver)
    scratch = functools.cache(functools.partial(_sliced.scratch, convolver, p, spec, layout))
    plan = _plan.make_plan(p, spec, scratch)
    return Job(spec, p, convolver, plan, scratch(plan))

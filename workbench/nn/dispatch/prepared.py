"""One call of a layer, with its back end chosen and its slices planned."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from workbench.backends.cpu_layer_kernels import CpuLayerKernels
from workbench.backends.cuda.lowered import Lowered
from workbench.backends.layer_kernels import Fixed, LayerKernels, bias_gradient
from workbench.backends.mvue import draws_for
from workbench.native.conv_shape import ConvShape
from workbench.nn.ops.arguments import OpArgs
from workbench.nn.ops.modes import without_autocast
from workbench.nn.slicing import plan as _plan
from workbench.nn.slicing import products as _sliced


class Backward(NamedTuple):
    """How this call's backward pass differs from the exact one."""

    kept: Tensor | None = None  # nobody reads the weight gradient outside this mask
    mask: Tensor | None = None  # the input gradient sees only these weights
    seed: Tensor | None = None  # the weight gradient is MVUE's estimate, drawn from this


@dataclass(frozen=True)
class PreparedOp:
    """Speaks of the layer's input and output, also where it is a transposed convolution."""

    spec: OpArgs
    problem: ConvShape
    layer_kernels: LayerKernels
    plan: _plan.SlicePlan = _plan.WHOLE
    scratch: int = 0  # reckoned only if slices were asked for
    note: str | None = None  # why `auto` chose this convolver

    @functools.cached_property
    def is_direct(self) -> bool:
        return _sliced.is_direct(self.spec, self.plan)

    @functools.cached_property
    def is_plain(self) -> bool:
        """A whole matrix product on our CPU kernels, which autocast leaves alone, and whose result
        is laid out as it should be."""
        ours = isinstance(self.layer_kernels, CpuLayerKernels)
        return ours and self.is_direct and not self.problem.kernel

    def taken(self, weight: Tensor, x: Tensor) -> Tensor:
        """The weight as the products take it, which under autocast may be a copy."""
        as_it_is = self.layer_kernels.casts_weight or weight.dtype == x.dtype
        return weight if as_it_is else weight.to(x.dtype)

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._across(self.spec.transposed, x, weight, bias, memory_format(x, weight))

    def fixed_output(self, fixed: Fixed, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        with without_autocast(x.device):
            return _laid_out(fixed(self.problem, x, bias), memory_format(x, weight))

    def input_gradient(self, dy: Tensor, x: Tensor, weight: Tensor, rule: Backward) -> Tensor:
        form = memory_format(x, weight)
        return self._across(not self.spec.transposed, dy, seen_by_input(weight, rule), None, form)

    def weight_gradient(self, dy: Tensor, x: Tensor, weight: Tensor, rule: Backward) -> Tensor:
        p, form = self.problem, memory_format(weight)
        with without_autocast(x.device):
            whole = self.is_direct and not self.spec.transposed
            if rule.seed is not None and whole and isinstance(self.layer_kernels, Lowered):
                return _laid_out(self.layer_kernels.drawn_gradient(p, dy, x, rule.seed), form)
            dy = seen_by_weight(dy, rule, self.layer_kernels)
            dy, x = (x, dy) if self.spec.transposed else (dy, x)
            if not self.is_direct:
                dweight = empty(p.weight_shape, weight, form)
                self._slices().weight_gradient(dy, x, rule.kept, dweight)
                return dweight
            if rule.seed is not None:
                return _laid_out(self.layer_kernels.estimated_gradient(p, dy, x), form)
            return _laid_out(self.layer_kernels.weight_gradient(p, dy, x, rule.kept), form)

    def parameter_gradients(
        self, dy: Tensor, x: Tensor, weight: Tensor, rule: Backward
    ) -> tuple[Tensor, Tensor]:
        """The weight's and the bias's, in one pass over dy where that can be."""
        if not self.is_direct or self.spec.transposed or rule.seed is not None:
            return self.weight_gradient(dy, x, weight, rule), bias_gradient(dy)
        with without_autocast(x.device):
            dweight, dbias = self.layer_kernels.with_bias_gradient(self.problem, dy, x, rule.kept)
            return _laid_out(dweight, memory_format(weight)), dbias

    def takes_by_columns(self, weight: Tensor, rule: Backward) -> bool:
        """Whether the weight lies transposed, as Hugging Face's does, and its gradient can too."""
        plain = self.is_direct and rule.seed is None and weight.is_cpu and weight.ndim == 2
        return plain and not weight.is_contiguous() and weight.T.is_contiguous()

    def gradient_by_columns(self, dy: Tensor, x: Tensor, rule: Backward) -> Tensor:
        p = self.problem._replace(inputs=self.problem.outputs, outputs=self.problem.inputs)
        kept = None if rule.kept is None else rule.kept.T
        with without_autocast(x.device):
            return self.layer_kernels.weight_gradient(p, x, dy, kept).T

    def _across(
        self, back: bool, x: Tensor, weight: Tensor, bias: Tensor | None, form: torch.memory_format
    ) -> Tensor:
        p = self.problem
        product = self.layer_kernels.back if back else self.layer_kernels.forward
        if self.is_plain:
            return product(p, x, weight, bias)
        with without_autocast(x.device):
            if self.is_direct:
                return _laid_out(product(p, x, weight, bias), form)
            result, slices = (
                empty(p.input_shape if back else p.output_shape, x, form),
                self._slices(),
            )
            (slices.back if back else slices.forward)(x, weight, bias, result)
            return result

    def _slices(self) -> _sliced.Sliced:
        return _sliced.Sliced(self.layer_kernels, self.problem, self.spec, self.plan)


def seen_by_input(weight: Tensor, rule: Backward) -> Tensor:
    return weight if rule.mask is None else torch.where(rule.mask, weight, 0)


def seen_by_weight(dy: Tensor, rule: Backward, layer_kernels: LayerKernels) -> Tensor:
    if rule.seed is None:
        return dy
    tokens = dy.detach().movedim(1, -1)
    rows = tokens.flatten(0, -2)
    return (
        layer_kernels.estimate(rows, draws_for(rows, rule.seed)).view(tokens.shape).movedim(-1, 1)
    )


def memory_format(*tensors: Tensor) -> torch.memory_format:
    """torch's rule for a convolution's result: channels last if any operand is."""
    for tensor in tensors if tensors[0].ndim > 3 else ():
        if (form := suggest_memory_format(tensor)) != torch.contiguous_format:
            return form
    return torch.contiguous_format


def empty(shape: tuple[int, ...], like: Tensor, form: torch.memory_format) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=form)


@functools.lru_cache(maxsize=1024)
def _strides(shape: tuple[int, ...], form: torch.memory_format) -> tuple[int, ...]:
    return torch.empty(shape, device="meta", memory_format=form).stride()


def _laid_out(tensor: Tensor, form: torch.memory_format) -> Tensor:
    """With exactly the strides of `empty`. Never a view, which cannot be changed in place."""
    if tensor.stride() != _strides(tensor.shape, form):
        return empty(tuple(tensor.shape), tensor, form).copy_(tensor)
    return tensor.detach() if tensor._is_view() else tensor

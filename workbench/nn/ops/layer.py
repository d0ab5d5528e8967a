"""The torch operators for any layer's product, in slices or whole, with their autograd.

The back end is chosen inside the operator, out of the compiler's sight, so the first call may come
from within `torch.compile(fullgraph=True)`. Where nothing is tracing, the same functions are called
directly, since the trip through the dispatcher costs as much as a small layer.
"""

from typing import Any

import torch
from torch import Tensor, nn

from workbench import backends
from workbench._errors import InputError
from workbench.backends.cuda.tensor_cores import ELEMENTS
from workbench.backends.layer_kernels import STOCK, bias_gradient
from workbench.nn.dispatch.cache import DispatchCache
from workbench.nn.dispatch.prepare import GradFlags, prepare
from workbench.nn.dispatch.prepared import (
    Backward,
    PreparedOp,
    empty,
    memory_format,
    seen_by_input,
    seen_by_weight,
)
from workbench.nn.ops.arguments import SCHEMA, OpArgs
from workbench.nn.ops.modes import autocast, computed_in, is_traced


def product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    spec: OpArgs,
    rule: Backward,
    link: DispatchCache,
    once: bool,
) -> Tensor:
    """Of tensors that `fit`, all but the weight cast for autocast. With `once`, the weight is
    frozen, and may stay packed."""
    recording = torch.is_grad_enabled()
    wanted = recording and x.requires_grad, recording and weight.requires_grad
    on_gpu = weight.dtype != x.dtype and backends.on_tensor_cores(spec.backend, weight.device)
    # Packing rounds an fp32 weight, and must see the parameter itself to know it again.
    wide = on_gpu and weight.dtype == torch.float32 and not (spec.slices or once)
    if is_traced(x, weight):
        return _forward_op(
            x, weight if wide else autocast(weight), bias, *rule, *wanted, *spec.flat()
        )
    trains = any(wanted) or (recording and bias is not None and bias.requires_grad)
    call = GradFlags(*wanted, rule.kept is not None, rule.seed is not None, once and not trains)
    if on_gpu and not wide:
        weight = autocast(weight)  # elsewhere, the job may spare this copy
    job = link.prepare(x, weight, spec, call, rule)
    if job.layer_kernels is STOCK and job.is_direct and rule.mask is rule.seed is None:
        return stock(x, weight, bias, spec)
    weight = job.taken(weight, x)
    if call.packed_once and job.is_direct:
        return job.fixed_output(link.fixed(job, weight), x, weight, bias)
    return _Eager.apply(x, weight, bias, rule, job, link) if trains else job.output(x, weight, bias)


def fit(x: Tensor, weight: Tensor, bias: Tensor | None, spec: OpArgs, wide: bool = False) -> bool:
    """Whether stock torch would take these, and none is empty. A `wide` weight is not cast yet."""
    if not isinstance(x, Tensor):
        return False
    axes = weight.ndim - 2
    for t in (x, weight, bias):
        if t is not None and (t.is_nested or t.layout != torch.strided or t.numel() == 0):
            return False
        if t is not None and t.device != x.device:
            return False
        if t is not None and computed_in(t) != computed_in(x) and not (wide and t is weight):
            return False
    geometry = spec.stride, spec.dilation, spec.before, spec.after, spec.output_padding
    if x.ndim != weight.ndim or any(len(values) != axes for values in geometry):
        return False
    if spec.groups < 1 or weight.shape[0] % spec.groups:
        return False
    for axis, (stride, dilation, before, after, extra) in enumerate(zip(*geometry, strict=True)):
        if min(stride, dilation) < 1 or min(before, after, extra) < 0:
            return False
        most = {"reflect": x.shape[2 + axis] - 1, "circular": x.shape[2 + axis]}
        padding = max(before, after)
        if extra >= max(stride, dilation) or padding > most.get(spec.padding_mode, padding):
            return False
    given, made = _shapes(x, weight, spec)
    has_bias = bias is None or bias.shape == (made[1],)
    return given[1] == x.shape[1] and has_bias and all(size > 0 for size in made)


def _shapes(x: Tensor, weight: Tensor, spec: OpArgs) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the layer's input and output."""
    p = spec.problem(x.shape, weight.shape)
    return (p.output_shape, p.input_shape) if spec.transposed else (p.input_shape, p.output_shape)


def padded(x: Tensor, spec: OpArgs) -> tuple[Tensor, OpArgs]:
    """Does whatever padding is not plain, as a stock layer does."""
    if spec.pads_plainly:
        return x, spec
    amounts = [n for pair in zip(spec.before[::-1], spec.after[::-1], strict=True) for n in pair]
    x = nn.functional.pad(x, amounts, spec.padding_mode.replace("zeros", "constant"))
    none = (0,) * len(spec.before)
    return x, OpArgs(*spec[:-3], none, none, spec.output_padding)


def stock(x: Tensor, weight: Tensor, bias: Tensor | None, spec: OpArgs) -> Tensor:
    if weight.ndim == 2:
        return nn.functional.linear(x, weight, bias)
    x, spec = padded(x, spec)
    geometry = spec.stride, spec.before, spec.dilation, spec.transposed, spec.output_padding
    bias = None if bias is None else autocast(bias)  # on a CPU, autocast skips this operator
    return torch.convolution(autocast(x), autocast(weight), bias, *geometry, spec.groups)


def _gradients(
    dy: Tensor, x: Tensor, weight: Tensor, spec: OpArgs, rule: Backward, wanted: tuple[bool, bool]
) -> list[Tensor | None]:
    """Those of x and of the weight, in a pass that is traced or is itself to be differentiated."""
    if not torch.is_grad_enabled():
        both = _backward_op(dy, x, weight, *rule, *wanted, *spec.flat())
        return [gradient if wants else None for gradient, wants in zip(both, wanted, strict=True)]
    x, weight = x.view_as(x), weight.view_as(weight).to(x.dtype)  # so that their hooks stay quiet
    results: list[Tensor | None] = [None, None]
    if wanted[0]:
        y = stock(x, seen_by_input(weight, rule), None, spec)
        (results[0],) = torch.autograd.grad(y, x, dy, create_graph=True)
    if wanted[1]:
        y, slopes = stock(x, weight, None, spec), seen_by_weight(dy, rule, STOCK)
        (results[1],) = torch.autograd.grad(y, weight, slopes, create_graph=True)
    return results


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, bias, ctx.rule, ctx.job, ctx.link = inputs
        # Where no gradient needs the input's values, they can be freed.
        needed = weight.requires_grad or memory_format(x) != torch.contiguous_format
        ctx.save_for_backward(x if needed else None, weight)
        ctx.shape = x.shape
        return ctx.job.output(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), dy, wanted = ctx.saved_tensors, grads[0], ctx.needs_input_grad[:2]
        job, rule = ctx.job, ctx.rule
        if x is None:
            x = dy.new_zeros((), requires_grad=True).expand(ctx.shape)
        if rule.kept is not None and not ctx.link.only_accumulates():
            rule = rule._replace(kept=None)
        wants_bias = ctx.needs_input_grad[2]
        if torch.is_grad_enabled() or is_traced(dy):
            dx, dweight = _gradients(dy, x, weight.to(dy.dtype), job.spec, rule, wanted)
        else:
            dx = job.input_gradient(dy, x, weight, rule) if wanted[0] else None
            if wanted[1] and job.takes_by_columns(weight, rule):
                dweight = job.gradient_by_columns(dy, x, rule)
            elif wanted[1] and wants_bias:
                return dx, *job.parameter_gradients(dy, x, weight, rule), None, None, None
            else:
                dweight = job.weight_gradient(dy, x, weight, rule) if wanted[1] else None
        return dx, dweight, bias_gradient(dy) if wants_bias else None, None, None, None


# Both operators end with the fields of a Backward, which two gradients are wanted, and a Spec.
_REST = f"Tensor? kept, Tensor? mask, Tensor? seed, bool of_input, bool of_weight, {SCHEMA}"


def _split(rest: tuple[Any, ...]) -> tuple[Backward, tuple[bool, bool], OpArgs]:
    return Backward(*rest[:3]), (rest[3], rest[4]), OpArgs.from_flat(rest[5:])


def _checked_job(
    x: Tensor, weight: Tensor, bias: Tensor | None, rest: tuple[Any, ...]
) -> PreparedOp:
    """A traced program may be run on other tensors than it was made for."""
    rule, wanted, spec = _split(rest)
    wide = weight.dtype == torch.float32 and x.dtype in ELEMENTS and not spec.slices
    wide = wide and backends.on_tensor_cores(spec.backend, weight.device)
    fits = (wide or weight.dtype == x.dtype) and (bias is None or bias.dtype == x.dtype)
    fits = fits and all(
        t is None or (t.shape, t.dtype, t.device) == (weight.shape, torch.bool, x.device)
        for t in rule[:2]
    )
    if not (fits and fit(x, weight, bias, spec, wide)):
        raise InputError("layer_product needs matching shapes, dtypes and devices.")
    call = GradFlags(*wanted, rule.kept is not None, rule.seed is not None)
    return prepare(x, weight, spec, call, rule, {})


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    job = _checked_job(x, weight, bias, rest)
    return job.output(x, job.taken(weight, x), bias)


def _backward(dy: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    job, (rule, wanted, spec) = _checked_job(x, weight, None, rest), _split(rest)
    if (dy.shape, dy.dtype, dy.device) != (_shapes(x, weight, spec)[1], x.dtype, x.device):
        raise InputError("layer_gradients needs matching shapes, dtypes and devices.")
    taken = job.taken(weight, x)
    return (
        job.input_gradient(dy, x, taken, rule) if wanted[0] else x.new_empty(0),
        job.weight_gradient(dy, x, taken, rule).to(weight.dtype) if wanted[1] else x.new_empty(0),
    )


def _fake_forward(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    return empty(_shapes(x, weight, _split(rest)[2])[1], x, memory_format(x, weight))


def _fake_backward(dy: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    of_input, of_weight = _split(rest)[1]
    return (
        empty(x.shape, x, memory_format(x, weight)) if of_input else x.new_empty(0),
        empty(weight.shape, weight, memory_format(weight)) if of_weight else x.new_empty(0),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rule, _, ctx.spec = _split(inputs[3:])
    ctx.save_for_backward(*inputs[:2], *rule)
    ctx.count = len(inputs)


def _traced_backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    x, weight, *rule = ctx.saved_tensors
    both = _gradients(dy, x, weight, ctx.spec, Backward(*rule), ctx.needs_input_grad[:2])
    return *both, bias_gradient(dy) if ctx.needs_input_grad[2] else None, *[None] * (ctx.count - 3)


_forward_op: Any = torch.library.custom_op(
    "workbench::layer_product",
    _forward,
    mutates_args=(),
    schema=f"(Tensor x, Tensor weight, Tensor? bias, {_REST}) -> Tensor",
)
_forward_op.register_fake(_fake_forward)
_forward_op.register_autograd(_traced_backward, setup_context=_save)

_backward_op: Any = torch.library.custom_op(
    "workbench::layer_gradients",
    _backward,
    mutates_args=(),
    schema=f"(Tensor dy, Tensor x, Tensor weight, {_REST}) -> (Tensor, Tensor)",
)
_backward_op.register_fake(_fake_backward)

"""The torch operators for any layer's product, in slices or whole, with their autograd.

As in _ops.py, the back end is chosen inside the operator, and the dispatcher is used only when
tracing.
"""

from typing import Any

import torch
from torch import Tensor, nn

from workbench._errors import InputError
from workbench.backends.convolver import STOCK
from workbench.nn._job import Job, empty, memory_format, prepare
from workbench.nn._link import Link
from workbench.nn._modes import computed_in, is_traced
from workbench.nn._spec import SCHEMA, Spec


def product(
    x: Tensor, weight: Tensor, bias: Tensor | None, spec: Spec, mask: Tensor | None, link: Link
) -> Tensor:
    """Of tensors that `fit`. With a `mask`, the weight's gradient outside it may be anything."""
    training = torch.is_grad_enabled()
    if is_traced(x, weight):
        return _forward_op(x, weight, bias, mask, training, *spec.flat())
    job = prepare(x, weight, spec, training)
    link.saw(job)
    if job.convolver is STOCK and job.is_direct:
        return stock(x, weight, bias, spec)
    return _Eager.apply(x, weight, bias, mask, job, link)


def fit(x: Tensor, weight: Tensor, bias: Tensor | None, spec: Spec) -> bool:
    """Whether stock torch would take these, and none of them is empty."""
    if not isinstance(x, Tensor):
        return False
    axes = weight.ndim - 2
    for t in (x, weight, bias):
        if t is not None and (t.is_nested or t.layout != torch.strided or t.numel() == 0):
            return False
        if t is not None and (computed_in(t) != computed_in(x) or t.device != x.device):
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


def _shapes(x: Tensor, weight: Tensor, spec: Spec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the layer's input and output."""
    p = spec.problem(x.shape, weight.shape)
    return (p.output_shape, p.input_shape) if spec.transposed else (p.input_shape, p.output_shape)


def padded(x: Tensor, spec: Spec) -> tuple[Tensor, Spec]:
    """Does whatever padding is not plain, as a stock layer does."""
    if spec.pads_plainly:
        return x, spec
    amounts = [n for pair in zip(spec.before[::-1], spec.after[::-1], strict=True) for n in pair]
    x = nn.functional.pad(x, amounts, spec.padding_mode.replace("zeros", "constant"))
    none = (0,) * len(spec.before)
    return x, Spec(*spec[:-3], none, none, spec.output_padding)


def stock(x: Tensor, weight: Tensor, bias: Tensor | None, spec: Spec) -> Tensor:
    if weight.ndim == 2:
        return nn.functional.linear(x, weight, bias)
    x, spec = padded(x, spec)
    geometry = spec.stride, spec.before, spec.dilation, spec.transposed, spec.output_padding
    return torch.convolution(x, weight, bias, *geometry, spec.groups)


def gradients(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    spec: Spec,
    mask: Tensor | None,
    wanted: tuple[bool, bool],
) -> tuple[Any, Any]:
    """Those of x and of the weight, or None for one that is not wanted."""
    results: Any
    # This pass may itself be differentiated.
    if (differentiated := torch.is_grad_enabled()) or x.numel() == 0:
        with torch.enable_grad():
            both = [
                t.view_as(t) if t.requires_grad else t.detach().requires_grad_()
                for t in (x, weight)
            ]
            y = stock(both[0], both[1], None, spec)
            results = torch.autograd.grad(y, both, dy, create_graph=differentiated)
    else:
        run = _backward_op if is_traced(dy, x, weight) else _backward
        results = run(dy, x, weight, mask, *wanted, *spec.flat())
    return results[0] if wanted[0] else None, results[1] if wanted[1] else None


def _bias_gradient(dy: Tensor) -> Tensor:
    return dy.sum([0, *range(2, dy.ndim)])


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, bias, ctx.mask, ctx.job, ctx.link = inputs
        ctx.save_for_backward(x if weight.requires_grad else _placeholder(x), weight)
        return ctx.job.output(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), dy, wanted = ctx.saved_tensors, grads[0], ctx.needs_input_grad[:2]
        job: Job = ctx.job
        mask = ctx.mask if ctx.mask is not None and ctx.link.only_accumulates() else None
        if torch.is_grad_enabled() or is_traced(dy):
            dx, dweight = gradients(dy, x, weight, job.spec, mask, wanted)
        else:
            dx = job.input_gradient(dy, x, weight) if wanted[0] else None
            dweight = job.weight_gradient(dy, x, weight, mask) if wanted[1] else None
        return (
            dx,
            dweight,
            _bias_gradient(dy) if ctx.needs_input_grad[2] else None,
            None,
            None,
            None,
        )


def _placeholder(x: Tensor) -> Tensor:
    """Stands in for an input whose values no gradient needs, so that they can be freed."""
    keeps_format = memory_format(x) == torch.contiguous_format
    return x.new_zeros(()).expand(x.shape) if keeps_format else x


def _checked_job(
    x: Tensor, weight: Tensor, bias: Tensor | None, training: bool, values: tuple[Any, ...]
) -> Job:
    """A traced program may be run on other tensors than it was made for."""
    same = all(t is None or t.dtype == x.dtype for t in (weight, bias))
    if not (same and fit(x, weight, bias, spec := Spec.from_flat(values))):
        raise InputError("layer_product needs matching shapes, dtypes and devices.")
    return prepare(x, weight, spec, training)


def _forward(x: Tensor, weight: Tensor, bias: Any, mask: Any, training: bool, *spec: Any) -> Tensor:
    return _checked_job(x, weight, bias, training, spec).output(x, weight, bias)


def _backward(
    dy: Tensor, x: Tensor, weight: Tensor, mask: Any, of_x: bool, of_weight: bool, *spec: Any
) -> tuple[Tensor, Tensor]:
    job = _checked_job(x, weight, None, True, spec)
    fits = (dy.shape, dy.dtype, dy.device) == (_shapes(x, weight, job.spec)[1], x.dtype, x.device)
    if mask is not None:
        fits &= (mask.shape, mask.dtype, mask.device) == (weight.shape, torch.bool, x.device)
    if not fits:
        raise InputError("layer_gradients needs matching shapes, dtypes and devices.")
    return (
        job.input_gradient(dy, x, weight) if of_x else x.new_empty(0),
        job.weight_gradient(dy, x, weight, mask) if of_weight else x.new_empty(0),
    )


def _fake_forward(
    x: Tensor, weight: Tensor, bias: Any, mask: Any, training: bool, *spec: Any
) -> Tensor:
    return empty(_shapes(x, weight, Spec.from_flat(spec))[1], x, memory_format(x, weight))


def _fake_backward(
    dy: Tensor, x: Tensor, weight: Tensor, mask: Any, of_x: bool, of_weight: bool, *spec: Any
) -> tuple[Tensor, Tensor]:
    return (
        empty(x.shape, x, memory_format(x, weight)) if of_x else x.new_empty(0),
        empty(weight.shape, x, memory_format(weight)) if of_weight else x.new_empty(0),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, mask, _, *spec = inputs
    ctx.spec = Spec.from_flat(spec)
    ctx.save_for_backward(x, weight, mask)


def _traced_backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    x, weight, mask = ctx.saved_tensors
    both = gradients(dy, x, weight, ctx.spec, mask, ctx.needs_input_grad[:2])
    dbias = _bias_gradient(dy) if ctx.needs_input_grad[2] else None
    return *both, dbias, None, None, *[None] * len(ctx.spec)


_forward_op: Any = torch.library.custom_op(
    "workbench::layer_product",
    _forward,
    mutates_args=(),
    schema=f"(Tensor x, Tensor weight, Tensor? bias, Tensor? mask, bool training, {SCHEMA}) "
    "-> Tensor",
)
_forward_op.register_fake(_fake_forward)
_forward_op.register_autograd(_traced_backward, setup_context=_save)

_backward_op: Any = torch.library.custom_op(
    "workbench::layer_gradients",
    _backward,
    mutates_args=(),
    schema="(Tensor dy, Tensor x, Tensor weight, Tensor? mask, bool of_x, bool of_weight, "
    f"{SCHEMA}) -> (Tensor, Tensor)",
)
_backward_op.register_fake(_fake_backward)

"""The operator behind every accelerated module, with its autograd.

A call goes module, operator, back end. Only a traced one takes torch's dispatcher, in traced.py,
since that trip costs as much as a small layer.
"""

from typing import Any

import torch
from torch import Tensor, nn

from workbench import backends
from workbench._errors import InputError
from workbench._internals.torch import is_transformed
from workbench.backends import rules
from workbench.backends.layer_kernels import STOCK, bias_gradient
from workbench.nn.arguments import Backward, OpArgs
from workbench.nn.dispatch.prepared import memory_format
from workbench.nn.modes import autocast, is_exported, is_traced
from workbench.nn.ops import tensor_cores, traced
from workbench.nn.ops.config import LayerConfig
from workbench.nn.ops.prune import prune_straight_through
from workbench.nn.ops.stock import fits_linear, padded, stock_product


def sparse_linear(x: Tensor, weight: Tensor, bias: Tensor | None, config: LayerConfig) -> Tensor:
    """`torch.nn.functional.linear`, skipping the zeros that `weight` has after its rule."""
    if config.sparse_input:
        return sparse_activation_linear(x, weight, bias, config)
    backend, rule = config.backend, config.rule
    if (torch.compiler.is_compiling() or torch.jit.is_tracing()) and is_exported():
        weight = prune_straight_through(weight, rule, backend) if rule in rules.PRUNING else weight
        return nn.functional.linear(x, weight, bias)
    fits = fits_linear(x, weight, bias) and x.numel() > 0 and weight.numel() > 0
    special = config.slicing is not None or config.backward is not None or config.cache.packs_once
    on_gpu = backends.on_tensor_cores(backend, weight.device) and rule not in rules.BLOCKS
    if fits and on_gpu and not special and not is_transformed():
        y = tensor_cores.linear(_as_rows(autocast(x)), weight, autocast(bias), rule, backend)
    else:
        if rule in rules.PRUNING:
            weight = prune_straight_through(weight, rule, backend)
            config = config._replace(rule=rules.HELD_BOTH_WAYS)
        if not fits:  # for bad input too, so that the error is torch's own
            return nn.functional.linear(x, weight, bias)
        y = layer_product(_as_rows(x), weight, bias, config.args(), config)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], weight.shape[0])


def sparse_activation_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, config: LayerConfig
) -> Tensor:
    """The same with the rule applied to x, as (tokens, in_features): y^T = W x^T, roles swapped."""
    if x.is_nested:  # TransformerEncoder makes these of a padded batch
        parts = x.unbind()
        y = sparse_activation_linear(torch.cat(parts), weight, bias, config)
        return torch.nested.as_nested_tensor(list(y.split(list(map(len, parts)))), layout=x.layout)
    if not fits_linear(x, weight, bias):
        pruned = config.rule in rules.PRUNING and x.ndim
        x = sparsify_rows(x, config.rule, config.backend) if pruned else x
        return nn.functional.linear(x, weight, bias)
    slicing = None if config.slicing is None else config.slicing.transposed()
    swapped = LayerConfig(config.backend, config.rule, slicing=slicing, cache=config.cache)
    y = sparse_linear(weight, _as_rows(x), None, swapped).T.contiguous()
    return (y if bias is None else y + autocast(bias)).view(*x.shape[:-1], weight.shape[0])


def sparsify_rows(x: Tensor, rule: str, backend: str) -> Tensor:
    return prune_straight_through(_as_rows(x), rule, backend).view(x.shape)


def _as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


def layer_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, args: OpArgs, config: LayerConfig
) -> Tensor:
    """A Linear's or a convolution's, of tensors that stock torch takes. None is empty."""
    recording, cache, slices = torch.is_grad_enabled(), config.cache, args.slices
    wanted = recording and x.requires_grad, recording and weight.requires_grad
    backward_rule = config.backward if recording else None
    if is_transformed():  # which cannot differentiate a custom operator
        if backward_rule is not None and any(wanted):
            raise InputError(
                "torch.func and forward mode cannot follow this method's backward pass."
            )
        return stock_product(x, weight, bias, args)
    if args.backend == backends.MASKED.name and not slices and backward_rule is None:
        return stock_product(x, weight, bias, args)

    if not (slices or args.pads_plainly):  # a slice pads itself
        x, args = padded(x, args)
    mask, seed = (None, None) if backward_rule is None else backward_rule.for_call(x, weight)
    samples = weight.is_cpu or args.rule in rules.BLOCKS  # no other product can use the mask
    backward = Backward(cache.mask_for(weight) if samples else None, mask, seed, *wanted)
    frozen = cache.packs_once and cache.is_frozen(weight)
    bias, x = autocast(bias), autocast(x)
    on_gpu = weight.dtype != x.dtype and backends.on_tensor_cores(args.backend, weight.device)
    # Packing rounds an fp32 weight, and must see the parameter itself to know it again.
    wide = on_gpu and weight.dtype == torch.float32 and not (slices or frozen)
    if is_traced(x, weight):
        weight = weight if wide else autocast(weight)
        return traced.layer_product(x, weight, bias, *backward, *args.flat())

    if on_gpu and not wide:
        weight = autocast(weight)  # elsewhere, the kernels may spare this copy
    trains = any(wanted) or (recording and bias is not None and bias.requires_grad)
    packed_once = frozen and not trains
    op = cache.prepare(x, weight, args, backward, packed_once)
    if op.kernels is STOCK and op.is_direct and mask is seed is None:
        return stock_product(x, weight, bias, args)
    weight = op.taken(weight, x)
    if trains:
        return _Product.apply(x, weight, bias, backward, op, cache)
    if packed_once and op.is_direct:
        return op.fixed_output(cache.fixed(op, weight), x, weight, bias)
    if op.is_plain:
        return op.kernels.forward(op.shape, x, weight, bias)
    return op.output(x, weight, bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, bias, ctx.backward_pass, op, ctx.cache = inputs
        # Where no gradient needs the input's values, they can be freed.
        needed = weight.requires_grad or memory_format(x) != torch.contiguous_format
        ctx.save_for_backward(x if needed else None, weight)
        ctx.op, ctx.input_shape = op, x.shape
        if op.is_plain:
            return op.kernels.forward(op.shape, x, weight, bias)
        return op.output(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), dy, op, backward = ctx.saved_tensors, grads[0], ctx.op, ctx.backward_pass
        of_input, of_weight, of_bias = ctx.needs_input_grad[:3]
        if x is None:
            x = dy.new_zeros((), requires_grad=True).expand(ctx.input_shape)
        if backward.kept is not None and not ctx.cache.only_accumulates():
            backward = backward._replace(kept=None)
        if torch.is_grad_enabled() or is_traced(dy):
            dx, dweight = traced.gradients(dy, x, weight.to(dy.dtype), op.args, backward)
        else:
            dx, dweight = op.input_gradient(dy, x, weight, backward) if of_input else None, None
            if of_weight:
                both = op.parameter_gradients(dy, x, weight, backward, of_bias)
                return dx, *both, None, None, None
        return dx, dweight, bias_gradient(dy) if of_bias else None, None, None, None

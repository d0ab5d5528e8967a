"""The functions behind every accelerated module. They take any input that the stock one does."""

import torch
from torch import Tensor, nn

from workbench import backends
from workbench.backends import rules
from workbench.nn import _gpu_ops, _layer_ops, _ops
from workbench.nn._link import UNLINKED, Link
from workbench.nn._modes import autocast, computed_in, is_transformed, needs_plain_torch
from workbench.nn._slicing import Slicing
from workbench.nn._spec import Spec, make_spec


def sparse_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, spec: Spec, link: Link
) -> Tensor:
    """Of tensors that `_layer_ops.fit`."""
    if is_transformed() or (spec.backend == backends.MASKED.name and not spec.slices):
        return _layer_ops.stock(x, weight, bias, spec)
    if not spec.slices:  # a slice pads itself
        x, spec = _layer_ops.padded(x, spec)
    mask, bias = link.mask_for(weight), None if bias is None else autocast(bias)
    return _layer_ops.product(autocast(x), autocast(weight), bias, spec, mask, link)


def sparse_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    backend: str,
    rule: str = rules.HELD,
    slicing: Slicing | None = None,
    link: Link = UNLINKED,
) -> Tensor:
    """`torch.nn.functional.linear`, skipping the zeros that `weight` has after `rule`."""
    on_gpu = backends.on_tensor_cores(backend, weight.device)
    general = slicing is not None or (not on_gpu and link.mask_for(weight) is not None)
    if general and _is_well_formed(x, weight, bias) and x.numel() and weight.numel():
        if rule in rules.PRUNING:
            weight = _ops.prune_straight_through(weight, rule == rules.BY_SIGN, backend)
            rule = rules.HELD_BOTH_WAYS
        spec = make_spec(backend, rule, slicing)
        y = sparse_convolution(_as_rows(x), weight, bias, spec, link)
        return y if x.ndim == 2 else y.view(*x.shape[:-1], weight.shape[0])
    accelerated = not needs_plain_torch(backend) and _is_well_formed(x, weight, bias)
    if on_gpu:
        accelerated = accelerated and x.numel() > 0 and weight.numel() > 0
    if rule in rules.PRUNING and not (accelerated and on_gpu):  # where it is fused with packing
        weight = _ops.prune_straight_through(weight, rule == rules.BY_SIGN, backend)
    if not accelerated:  # for bad input too, so that the error is torch's own
        return nn.functional.linear(x, weight, bias)
    rows, bias = _as_rows(autocast(x)), None if bias is None else autocast(bias)
    if on_gpu:  # packing casts an fp32 weight, after ranking it
        weight = weight if weight.dtype == rows.dtype else weight.float()
        y = _gpu_ops.linear(rows, weight, bias, rule, backend)
    else:
        y = _ops.linear(rows, autocast(weight), bias, backend)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], weight.shape[0])


def sparse_activation_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    backend: str,
    rule: str,
    slicing: Slicing | None = None,
    link: Link = UNLINKED,
) -> Tensor:
    """The same with `rule` applied to x, as (tokens, in_features): y^T = W x^T, roles swapped."""
    if x.is_nested:  # TransformerEncoder makes these of a padded batch
        parts = x.unbind()
        y = sparse_activation_linear(torch.cat(parts), weight, bias, backend, rule, slicing, link)
        return torch.nested.as_nested_tensor(list(y.split(list(map(len, parts)))), layout=x.layout)
    if not _is_well_formed(x, weight, bias):
        x = sparsify_rows(x, rule, backend) if rule in rules.PRUNING and x.ndim else x
        return nn.functional.linear(x, weight, bias)
    swapped = None if slicing is None else slicing.transposed()
    y = sparse_linear(weight, _as_rows(x), None, backend, rule, swapped, link).T.contiguous()
    return (y if bias is None else y + autocast(bias)).view(*x.shape[:-1], weight.shape[0])


def sparsify_rows(x: Tensor, rule: str, backend: str) -> Tensor:
    return _ops.prune_straight_through(_as_rows(x), rule == rules.BY_SIGN, backend).view(x.shape)


def _as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


def _is_well_formed(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if x.is_nested or x.layout != torch.strided or x.ndim == 0 or weight.ndim != 2:
        return False
    if x.shape[-1] != weight.shape[1] or (bias is not None and bias.shape != weight.shape[:1]):
        return False
    dtype = computed_in(x)
    return all(
        t is None or (computed_in(t) == dtype and t.device == x.device) for t in (weight, bias)
    )

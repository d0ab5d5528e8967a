"""The functions behind every accelerated module. They take any input that the stock one does."""

import torch
from torch import Tensor, nn

from workbench import backends
from workbench._errors import InputError
from workbench.backends import rules
from workbench.nn.dispatch.layer_config import LayerConfig
from workbench.nn.dispatch.prepared import Backward
from workbench.nn.ops import layer as _layer_ops
from workbench.nn.ops import tensor_cores
from workbench.nn.ops.arguments import OpArgs
from workbench.nn.ops.modes import autocast, computed_in, is_transformed
from workbench.nn.ops.prune import prune_straight_through


def layer_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, spec: OpArgs, setup: LayerConfig
) -> Tensor:
    """Of tensors that `_layer_ops.fit`."""
    ruled = setup.backward is not None and torch.is_grad_enabled()
    if is_transformed():
        if ruled and (x.requires_grad or weight.requires_grad):
            raise InputError(
                "torch.func and forward mode cannot follow this method's backward pass."
            )
        return _layer_ops.stock(x, weight, bias, spec)
    if spec.backend == backends.MASKED.name and not (spec.slices or ruled):
        return _layer_ops.stock(x, weight, bias, spec)
    if not spec.slices:  # a slice pads itself
        x, spec = _layer_ops.padded(x, spec)
    changes = setup.backward.for_call(x, weight) if setup.backward and ruled else (None, None)
    samples = weight.is_cpu or spec.rule in rules.BLOCKS  # no other product can use the mask
    rule = Backward(setup.link.mask_for(weight) if samples else None, *changes)
    once = setup.link.packs_once and _is_frozen(weight, setup.link.parameter)
    bias = None if bias is None else autocast(bias)
    return _layer_ops.product(autocast(x), weight, bias, spec, rule, setup.link, once)


def _is_frozen(weight: Tensor, parameter: Tensor | None) -> bool:
    """Of the parameter, or of its whole transpose."""
    if torch.compiler.is_compiling() or parameter is None or parameter.requires_grad:
        return False
    return weight is parameter or (
        weight._base is parameter and weight.numel() == parameter.numel()
    )


def sparse_linear(x: Tensor, weight: Tensor, bias: Tensor | None, setup: LayerConfig) -> Tensor:
    """`torch.nn.functional.linear`, skipping the zeros that `weight` has after the setup's rule."""
    if setup.sparse_input:
        return sparse_activation_linear(x, weight, bias, setup)
    backend, rule = setup.backend, setup.rule
    fits = _is_well_formed(x, weight, bias) and x.numel() > 0 and weight.numel() > 0
    special = setup.slicing is not None or setup.backward is not None or setup.link.packs_once
    on_gpu = backends.on_tensor_cores(backend, weight.device) and rule not in rules.BLOCKS
    if fits and on_gpu and not special and not is_transformed():
        rows, bias = _as_rows(autocast(x)), None if bias is None else autocast(bias)
        # Pruning is fused with packing, which casts an fp32 weight after ranking it.
        weight = weight if weight.dtype == rows.dtype else weight.float()
        y = tensor_cores.linear(rows, weight, bias, rule, backend)
    else:
        if rule in rules.PRUNING:
            weight = prune_straight_through(weight, rule == rules.BY_SIGN, backend)
            setup = LayerConfig(backend, rules.HELD_BOTH_WAYS, *setup[2:])
        if not fits:  # for bad input too, so that the error is torch's own
            return nn.functional.linear(x, weight, bias)
        y = layer_product(_as_rows(x), weight, bias, setup.spec(), setup)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], weight.shape[0])


def sparse_activation_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, setup: LayerConfig
) -> Tensor:
    """The same with the rule applied to x, as (tokens, in_features): y^T = W x^T, roles swapped."""
    if x.is_nested:  # TransformerEncoder makes these of a padded batch
        parts = x.unbind()
        y = sparse_activation_linear(torch.cat(parts), weight, bias, setup)
        return torch.nested.as_nested_tensor(list(y.split(list(map(len, parts)))), layout=x.layout)
    if not _is_well_formed(x, weight, bias):
        pruned = setup.rule in rules.PRUNING and x.ndim
        x = sparsify_rows(x, setup.rule, setup.backend) if pruned else x
        return nn.functional.linear(x, weight, bias)
    slicing = None if setup.slicing is None else setup.slicing.transposed()
    swapped = LayerConfig(setup.backend, setup.rule, None, slicing, setup.link)
    y = sparse_linear(weight, _as_rows(x), None, swapped).T.contiguous()
    return (y if bias is None else y + autocast(bias)).view(*x.shape[:-1], weight.shape[0])


def sparsify_rows(x: Tensor, rule: str, backend: str) -> Tensor:
    return prune_straight_through(_as_rows(x), rule == rules.BY_SIGN, backend).view(x.shape)


def _as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


def _is_well_formed(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not isinstance(x, Tensor) or x.is_nested or x.layout != torch.strided:
        return False
    if x.ndim == 0 or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        return False
    if bias is not None and bias.shape != weight.shape[:1]:
        return False
    dtype = computed_in(x)
    return all(
        t is None or (computed_in(t) == dtype and t.device == x.device) for t in (weight, bias)
    )

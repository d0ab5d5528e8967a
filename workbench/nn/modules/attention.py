"""`nn.MultiheadAttention`'s forward pass, with its projections made by the caller."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Project = Callable[[str, Tensor, Tensor, Tensor | None], Tensor]  # name, x, weight, bias


def takes(module: Any, inputs: tuple[Any, ...], padding: Any, mask: Any, is_causal: bool) -> bool:
    """Whether the call is well formed. Any other is left to torch, and to its errors."""
    masks = [own for own in (padding, mask) if own is not None]
    if not all(isinstance(t, Tensor) and not t.is_nested for t in (*inputs, *masks)):
        return False
    query, key, value = inputs
    if query.ndim not in (2, 3) or key.ndim != query.ndim or key.shape[:-1] != value.shape[:-1]:
        return False
    along = 1 if module.batch_first and query.ndim == 3 else 0
    batch = (query.shape[1 - along],) if query.ndim == 3 else ()
    lengths = query.shape[along], key.shape[along]
    masks_fit = (padding is None or padding.shape == (*batch, lengths[1])) and (
        mask is None or mask.shape in (lengths, (math.prod(batch) * module.num_heads, *lengths))
    )
    return (
        masks_fit
        and all(t.numel() > 0 for t in inputs)
        and (not batch or key.shape[1 - along] == batch[0])
        and tuple(t.shape[-1] for t in inputs) == (module.embed_dim, module.kdim, module.vdim)
        and all(own.dtype == torch.bool or own.is_floating_point() for own in masks)
        and not (is_causal and mask is None)
    )


def attend(
    module: Any,
    project: Project,
    inputs: tuple[Tensor, Tensor, Tensor],
    padding: Tensor | None,
    mask: Tensor | None,
    need_weights: bool,
    average: bool,
    is_causal: bool,
) -> tuple[Tensor, Tensor | None]:
    batched, dtype = inputs[0].ndim == 3, inputs[0].dtype

    def by_head(x: Tensor) -> Tensor:
        """(batch, heads, length, features)."""
        x = x[None] if not batched else x if module.batch_first else x.transpose(0, 1)
        return x.unflatten(-1, (module.num_heads, -1)).transpose(1, 2)

    q, k, v = map(by_head, _projections(module, project, *inputs))
    k, v, added = _with_extra_places(module, k, v)
    # As in torch, the hint replaces the mask wherever it can.
    is_causal = is_causal and padding is None and not need_weights
    bias = None if is_causal else _joined(mask, padding, q, dtype, added)
    dropout, weights = module.dropout if module.training else 0.0, None
    if need_weights:
        scores = (q * math.sqrt(1 / q.shape[-1])) @ k.mT
        weights = (scores if bias is None else scores + bias).softmax(-1)
        weights = functional.dropout(weights, dropout) if dropout else weights
        mixed = weights @ v
        weights = weights.mean(1) if average else weights
    else:
        mixed = functional.scaled_dot_product_attention(q, k, v, bias, dropout, is_causal)
    # Laid out by place first, as torch's is, so that a dropout after it draws the same numbers.
    joined, out = mixed.permute(2, 0, 1, 3).flatten(2), module.out_proj
    y = project("out_proj.weight", joined, out.weight, out.bias)
    if not batched:
        return y[:, 0], None if weights is None else weights[0]
    return y.transpose(0, 1) if module.batch_first else y, weights


def _projections(
    module: Any, project: Project, query: Tensor, key: Tensor, value: Tensor
) -> list[Tensor]:
    weight, bias, width = module.in_proj_weight, module.in_proj_bias, module.embed_dim
    if weight is not None and query is key is value:
        return list(project("in_proj_weight", query, weight, bias).split(width, -1))
    names = ["in_proj_weight"] * 3 if weight is not None else [f"{c}_proj_weight" for c in "qkv"]
    weights = [getattr(module, name) for name in names] if weight is None else weight.split(width)
    biases = [None] * 3 if bias is None else bias.split(width)
    return [project(*own) for own in zip(names, (query, key, value), weights, biases, strict=True)]


def _with_extra_places(module: nn.MultiheadAttention, k: Tensor, v: Tensor) -> tuple[Any, ...]:
    """Appends the learnt key and value and the zero ones, and says how many places that adds."""
    length, shape = k.shape[2], (len(k), module.num_heads, 1, -1)
    if module.bias_k is not None and module.bias_v is not None:
        k, v = (
            torch.cat([x, own.view(shape[1:]).expand(shape).to(x.dtype)], 2)
            for x, own in ((k, module.bias_k), (v, module.bias_v))
        )
    if module.add_zero_attn:
        k, v = (functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
    return k, v, k.shape[2] - length


def _joined(
    mask: Tensor | None, padding: Tensor | None, q: Tensor, dtype: torch.dtype, added: int
) -> Tensor | None:
    """Both masks as one term of the scores."""
    total = None
    if mask is not None:
        total = _additive(mask.unflatten(0, q.shape[:2]) if mask.ndim == 3 else mask, dtype)
    if padding is not None:
        own = _additive(padding.view(len(q), 1, 1, -1), dtype)
        total = own if total is None else total + own
    return functional.pad(total, (0, added)) if added and total is not None else total


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -math.inf)

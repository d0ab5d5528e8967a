"""The attributes in which modules keep their sizes, and how they go with the tensors' shapes."""

import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from torch import nn

from workbench._internals.torch import ConvNd, NormBase, buffer_table, parameter_table

Shape = tuple[int, ...]
Size = int | Shape

_STOCK: dict[Any, tuple[str, ...]] = {
    nn.Linear: ("in_features", "out_features"),
    ConvNd: ("in_channels", "out_channels", "groups"),
    NormBase: ("num_features",),
    nn.LayerNorm | nn.RMSNorm: ("normalized_shape",),
    nn.GroupNorm: ("num_channels",),
    nn.PReLU: ("num_parameters",),
    nn.Embedding: ("embedding_dim",),
    nn.RNNBase | nn.RNNCellBase: ("input_size", "hidden_size"),
    nn.MultiheadAttention: ("embed_dim", "kdim", "vdim", "num_heads"),
    nn.Unflatten: ("unflattened_size",),
}
# How the name of a size ends, in a module that is not one of torch's.
_SIZE_NAME = re.compile(
    r"([a-z]\w*?)?(heads?|features|channels|planes|size|shape|dim|width|hidden|units|embd|embed)"
    r"|d_[a-z]+|n[fxh]"
)
# What a Hugging Face module may read from its config as it runs.
_OF_CONFIG = ("num_attention_heads", "num_key_value_heads")


def sizes_of(module: nn.Module) -> dict[str, Size]:
    """The only attributes that shrinking may change."""
    names = next((own for kind, own in _STOCK.items() if isinstance(module, kind)), None)
    if names is None:
        stock = type(module).__module__.startswith("torch.")
        names = () if stock else tuple(filter(_SIZE_NAME.fullmatch, vars(module)))
    found = {name: as_size(vars(module).get(name)) for name in names}
    if names and not any(isinstance(module, kind) for kind in _STOCK):
        config = vars(module).get("config")
        found |= {f"config.{key}": as_size(getattr(config, key, None)) for key in _OF_CONFIG}
    return {name: size for name, size in found.items() if size is not None}


def as_size(value: Any) -> Size | None:
    if isinstance(value, list | tuple):
        return tuple(value) if all(type(item) is int for item in value) else None
    return value if type(value) is int else None


def shapes_of(module: nn.Module) -> dict[str, Shape]:
    """Of its own parameters and buffers."""
    tensors = parameter_table(module) | buffer_table(module)
    return {name: tuple(tensor.shape) for name, tensor in tensors.items() if tensor is not None}


def can_gain_bias(module: nn.Module) -> bool:
    has_slot = "bias" in parameter_table(module) and module.bias is None
    return has_slot and isinstance(module, nn.Linear | ConvNd)


def sizes_for(module: nn.Module, shapes: Mapping[str, Shape]) -> dict[str, Size]:
    """What a module's sizes become once its tensors have these shapes, as far as they tell."""
    weight, own = shapes.get("weight"), shapes_of(module)
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        first = "_l0" if isinstance(module, nn.RNNBase) else ""
        if not (ih := shapes.get(f"weight_ih{first}")):
            return {}
        gates = own[f"weight_ih{first}"][0] // module.hidden_size
        return {"input_size": ih[1], "hidden_size": ih[0] // gates}
    if isinstance(module, nn.MultiheadAttention):
        inputs = (shapes.get(f"{x}_proj_weight") or shapes["in_proj_weight"] for x in "qkv")
        width, keys, values = (shape[1] for shape in inputs)
        heads = width // module.head_dim
        return {"embed_dim": width, "kdim": keys, "vdim": values, "num_heads": heads}
    if weight is None:
        return {}
    if isinstance(module, nn.Linear):
        return {"out_features": weight[0], "in_features": weight[1]}
    if isinstance(module, ConvNd):
        groups = module.groups
        if groups > 1 and groups == module.in_channels:  # depthwise
            groups = groups * weight[0] // own["weight"][0]
        ends = weight[1] * groups, weight[0]
        inputs_, outputs = reversed(ends) if module.transposed else ends
        return {"in_channels": inputs_, "out_channels": outputs, "groups": groups}
    if isinstance(module, nn.Embedding):
        return {"embedding_dim": weight[1]}
    if isinstance(module, nn.PReLU):
        return {"num_parameters": weight[0]}
    if type(module).__name__ == "Conv1D":  # Hugging Face's, which stores (in, out)
        return {k: size for k, size in zip(("nx", "nf"), weight, strict=True) if hasattr(module, k)}
    return {}


def shapes_for(module: nn.Module, sizes: Mapping[str, Size]) -> dict[str, Shape]:
    """The shapes that a stock module with these sizes has, of the tensors that it may have."""
    m: Any = SimpleNamespace(**{**vars(module), **sizes})
    if isinstance(module, nn.Linear):
        return {"weight": (m.out_features, m.in_features), "bias": (m.out_features,)}
    if isinstance(module, ConvNd):
        whole, grouped = (m.out_channels, m.in_channels)[:: -1 if m.transposed else 1]
        if whole % m.groups or grouped % m.groups:
            return {"weight": ()}
        return {"weight": (whole, grouped // m.groups, *m.kernel_size), "bias": (m.out_channels,)}
    if isinstance(module, NormBase):
        return dict.fromkeys(("weight", "bias", "running_mean", "running_var"), (m.num_features,))
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return dict.fromkeys(("weight", "bias"), tuple(m.normalized_shape))
    if isinstance(module, nn.GroupNorm):
        return dict.fromkeys(("weight", "bias"), (m.num_channels,))
    if isinstance(module, nn.PReLU):
        return {"weight": (m.num_parameters,)}
    if isinstance(module, nn.Embedding):
        return {"weight": (m.num_embeddings, m.embedding_dim)}
    if isinstance(module, nn.MultiheadAttention):
        width = m.num_heads * m.head_dim
        inputs = {"q": m.embed_dim, "k": m.kdim, "v": m.vdim}
        apart = {f"{x}_proj_weight": (width, size) for x, size in inputs.items()}
        return {**apart, "in_proj_weight": (3 * width, m.embed_dim), "in_proj_bias": (3 * width,)}
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return _recurrent_shapes(module, m)
    return {}


def _recurrent_shapes(module: nn.RNNBase | nn.RNNCellBase, m: Any) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    state = getattr(m, "proj_size", 0) or m.hidden_size
    for name, old in shapes_of(module).items():
        rows = old[0] // module.hidden_size * m.hidden_size if old else 0
        if name.startswith("bias_"):
            shapes[name] = (rows,)
        elif name.startswith("weight_hh"):
            shapes[name] = (rows, state)
        elif name.startswith("weight_hr"):
            shapes[name] = (state, m.hidden_size)
        elif name.removesuffix("_reverse") in ("weight_ih", "weight_ih_l0"):
            shapes[name] = (rows, m.input_size)
        elif name.startswith("weight_ih"):
            shapes[name] = (rows, state * (1 + m.bidirectional))
    return shapes

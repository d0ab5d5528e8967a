"""Which rule each of torch's operators follows. To support another, add its name here."""

import functools
import re
from typing import Any

import torch

from workbench._internals.torch import overload_name, schema
from workbench.surgery import layers, movement
from workbench.surgery.movement import Rule

_NAMES: dict[Rule, str] = {
    layers.linear: "linear",
    layers.addmm: "addmm",
    layers.matmul: "matmul mm bmm baddbmm",
    layers.attention: "scaled_dot_product_attention",
    layers.embedding: "embedding",
    layers.convolution: "convolution",
    layers.per_channel: "batch_norm instance_norm group_norm prelu",
    layers.layer_norm: "layer_norm rms_norm",
    layers.recurrent: "lstm gru rnn_tanh rnn_relu",
    layers.recurrent_cell: "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
    # Those that torch does not tag as pointwise.
    movement.pointwise: "alias detach _to_copy copy fill zero zeros_like ones_like full_like "
    "empty_like bernoulli native_dropout hardswish log_sigmoid rrelu masked_fill",
    movement.factory: "zeros ones full empty new_zeros new_ones new_full new_empty",
    movement.expand: "expand",
    movement.repeat: "repeat",
    movement.permute: "permute transpose t",
    movement.reshape: "view _unsafe_view reshape flatten unflatten squeeze unsqueeze",
    movement.select: "select unbind",
    movement.narrow: "slice",
    movement.index: "index",
    movement.split: "chunk unsafe_chunk split unsafe_split split_with_sizes",
    movement.gate: "glu",
    movement.concatenate: "cat stack",
    movement.along: "sum mean prod var std var_mean amax amin max min argmax argmin logsumexp "
    "linalg_vector_norm softmax log_softmax cumsum flip roll sort topk index_select",
    movement.pad: "pad constant_pad_nd",
    movement.repack: "_pack_padded_sequence _pad_packed_sequence",
}
_BY_NAME = {name: rule for rule, names in _NAMES.items() for name in names.split()}
_SPATIAL = re.compile(r"(adaptive_)?(max|avg)_pool\dd(_with_indices)?|_?upsample_\w+\dd(_aa)?")


@functools.cache
def rule_for(op: Any) -> Rule | None:
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not schema(op).returns:
        return None
    if torch.Tag.pointwise in op.tags and "Tensor" in str(schema(op).returns[0].type):
        return movement.pointwise
    if any(argument.is_out for argument in schema(op).arguments):
        return None
    if _SPATIAL.fullmatch(name):
        return movement.spatial
    if name.endswith("_") and not name.endswith("__"):  # in place
        twin = getattr(getattr(torch.ops.aten, name[:-1], None), overload_name(op), None)
        return _BY_NAME.get(name[:-1]) if twin is None else rule_for(twin)
    return _BY_NAME.get(name)

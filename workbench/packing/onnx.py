"""A model as an ONNX file, which is checked in onnxruntime."""

import copy
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench._calling import called
from workbench._errors import InputError, WorkbenchError, refusing_without_extra
from workbench._internals.torch import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from workbench.packing.huggingface import pretrained_parts, turn_cache_off


def require_onnx() -> None:
    with refusing_without_extra("onnx", "an ONNX export"):
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401


def is_widened(model: nn.Module) -> bool:
    """onnxruntime has few operators for 16 bits on a CPU, so such a model is written in fp32."""
    return any(own.is_floating_point() and own.element_size() < 4 for own in model.parameters())


class _Flat(nn.Module):
    """Takes the tensors of the model's inputs in order, and gives those of its output."""

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        super().__init__()
        self.model, (self._leaves, self._tree) = model, tree_flatten(inputs)

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(own, Tensor) else own for own in self._leaves]
        output = called(self.model, tree_unflatten(leaves, self._tree))
        return tuple(own for own in tree_leaves(output) if isinstance(own, Tensor))


def round_trip(model: nn.Module, path: Path, inputs: Any) -> list[Tensor]:
    """Writes the file, and returns what onnxruntime computes from it."""
    import onnxruntime

    model = copy.deepcopy(model).cpu().eval()
    for part in pretrained_parts(model).values():
        turn_cache_off(part)
    inputs = tree_map_only(
        Tensor, Tensor.cpu, dict(inputs) if isinstance(inputs, Mapping) else inputs
    )
    if is_widened(model):
        model = model.float()
        inputs = tree_map_only(Tensor, lambda t: t.float() if t.is_floating_point() else t, inputs)
    tensors = [own.contiguous() for own in tree_leaves(inputs) if isinstance(own, Tensor)]
    program = _exported(_Flat(model, inputs).eval(), tensors)
    program.save(path)
    _require_zeros(program, model)
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    feed = {f"input_{place}": own.numpy() for place, own in enumerate(tensors)}
    feed = {own.name: feed[own.name] for own in session.get_inputs()}
    return [torch.from_numpy(own) for own in session.run(None, feed)]


def _exported(model: _Flat, tensors: list[Tensor]) -> Any:
    """The batch may have any size, and so may a sequence of tokens, if the model's code allows."""
    free = [range(min(own.ndim, 1 if own.is_floating_point() else 2)) for own in tensors]
    shapes = [dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in free]
    names = [f"input_{place}" for place in range(len(tensors))]
    log = logging.getLogger("torch.onnx")
    level = log.level
    try:
        log.setLevel(logging.ERROR)  # it lists every optional package that it lacks
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return torch.onnx.export(
                model, (tensors,), input_names=names, dynamic_shapes=(shapes,), verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot export this model to ONNX: {cause}") from error
    finally:
        log.setLevel(level)


def _require_zeros(program: Any, model: nn.Module) -> None:
    """The file's weights may be transposed or have a norm folded in, so zeros are counted."""
    stored = [own.const_value.numpy() for own in program.model.graph.initializers.values()]
    room = sum(own.numel() for own in model.parameters()) - sum(own.size for own in stored)
    ours = sum(int((own == 0).sum()) for own in model.parameters() if own.ndim > 1)
    theirs = sum(int((own == 0).sum()) for own in stored)
    if theirs < ours - max(0, room):  # a weight that the model never uses is left out
        raise WorkbenchError(
            f"the ONNX file holds {theirs:,} zeros, and the model {ours:,}. Nothing was exported."
        )

"""Puts compressed layers in the place of dense ones, and back."""

from collections.abc import Mapping

from torch import Tensor, nn

from workbench._internals.torch import child_table
from workbench.nn.compressed.linear import CompressedLinear, compressed_layers
from workbench.nn.modules.reclass import stock_class


def matrix_of(module: nn.Module) -> Tensor | None:
    """The (outputs, inputs) weight of a module that a CompressedLinear can stand in for.

    A subclass may compute something else, or have its weight read by its parent, as in attention.
    """
    cls, weight = stock_class(module), getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or "forward" in vars(module):
        return None
    is_conv1d = (cls.__module__, cls.__name__) == ("transformers.pytorch_utils", "Conv1D")
    return weight if cls is nn.Linear else weight.T if is_conv1d else None


def replace_modules(model: nn.Module, made: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Under each of their names. Returns the model, or what replaces it."""
    for parent in list(model.modules()) if made else ():
        for name, child in list(child_table(parent).items()):
            if child in made:
                setattr(parent, name, made[child].train(child.training))
    leave_fused_paths(model)
    return made.get(model, model)


def leave_fused_paths(model: nn.Module) -> None:
    """Torch's encoder layers have one for inference, which reads their weights as matrices."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and compressed_layers(module):
            module.activation_relu_or_gelu = 0
        if isinstance(module, nn.TransformerEncoder) and compressed_layers(module):
            module.use_nested_tensor = False


def decompress(model: nn.Module) -> nn.Module:
    layers: list[CompressedLinear] = [*compressed_layers(model).values()]
    return replace_modules(model, {layer: layer.to_dense() for layer in layers})


def index_keys(model: nn.Module) -> set[str]:
    """Those of its `state_dict` that a dense model's lacks."""
    prefixes = (key.removesuffix("weight") for key in compressed_layers(model))
    return {prefix + part for prefix in prefixes for part in ("offsets", "columns")}

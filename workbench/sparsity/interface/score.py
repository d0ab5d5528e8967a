"""What matters in a weight: the parts that methods take as `score`, `drop` and `grow`."""

import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from workbench._errors import InputError, name_of, require_choice
from workbench.sparsity.interface.layer_view import LayerView

BY_NAME: dict[str, Callable[..., Tensor]] = {
    "magnitude": lambda weight: weight.abs_(),
    "gradient": lambda grad: grad.abs_(),
    "saliency": lambda weight, grad: weight.mul_(grad).abs_(),
    "random": lambda layer: layer.random(),
}
_OF_INPUTS = ("input_norms", "input_gram")
_FIELDS = ("weight", "grad", "mask", "state", "step", "generator", "layer", *_OF_INPUTS)


class Score:
    """Turns a method's option into a function of a layer, which returns that layer's scores.

    Args:
        given: "magnitude", "gradient", "saliency", "random", or a function. Its parameters are
            filled by name: `weight`, `grad`, `mask`, `state`, `step`, `generator`, `input_norms`,
            `input_gram` or `layer`. A first parameter of another name gets the weight, and a second
            the gradient.
        option: What to call it in an error.

    Example:
        >>> wb.methods.Score(lambda weight, grad: weight * grad).needs_grad
        True
    """

    def __init__(self, given: str | Callable[..., Tensor], option: str = "score") -> None:
        if not callable(given):
            require_choice(option, given, BY_NAME)
        self._function = given if callable(given) else BY_NAME[given]
        # It is asked at every step, and only ours are sure to be hashable.
        self._filled = (_filled if callable(given) else _filled_once)(self._function)
        self.needs_grad = any(f == "grad" and p.default is p.empty for p, f in self._filled)
        """Whether it cannot do without `layer.grad`."""
        fields = ("grad", "layer") if callable(given) else ("grad",)
        self.may_read_grad = any(field in fields for _, field in self._filled)
        """Whether it reads `layer.grad`, or gets the whole layer and so might."""
        self.needs_inputs = any(field in _OF_INPUTS for _, field in self._filled)
        """Whether it reads the calibration inputs."""

    def is_ready(self, layer: LayerView) -> bool:
        """False if it needs a gradient, and the layer has none."""
        return not self.needs_grad or layer._param.gradient.dense is not None

    def __call__(self, layer: LayerView) -> Tensor:
        given = [(p, layer if f == "layer" else getattr(layer, f)) for p, f in self._filled]
        args = [value for p, value in given if p.kind is p.POSITIONAL_ONLY]
        kwargs = {p.name: value for p, value in given if p.kind is not p.POSITIONAL_ONLY}
        return layer._scores(self._function(*args, **kwargs))


def _filled(function: Callable[..., Tensor]) -> list[tuple[inspect.Parameter, str]]:
    """The parameters that we fill, each with the field that it gets."""
    try:
        declared = [*inspect.signature(function).parameters.values()]
    except ValueError:  # torch's own functions have no signature
        declared = []
    named = [p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    filled = [p for i, p in enumerate(named) if p.default is p.empty or p.name == "grad" or not i]
    if not filled:
        return [(inspect.Parameter("weight", inspect.Parameter.POSITIONAL_ONLY), "weight")]
    for parameter in filled[2:]:
        if parameter.name not in _FIELDS:
            raise InputError(
                f"the score {name_of(function)} takes {parameter.name!r}. "
                f"It can be given {', '.join(_FIELDS)}."
            )
    return [(p, p.name if p.name in _FIELDS else _FIELDS[i]) for i, p in enumerate(filled)]


_filled_once = functools.cache(_filled)


def demoted(scores: Tensor, alive: Tensor) -> Tensor:
    """The scores, with some ranked below all the rest. They stay finite, so they can be summed.

    Args:
        scores: Floating-point scores.
        alive: True for those that keep their value.

    Example:
        >>> wb.methods.demoted(torch.tensor([9.0, -2.0]), torch.tensor([False, True]))
        tensor([-2.0200, -2.0000])
    """
    if alive.all():
        return scores
    lowest = scores.nan_to_num(0).min().clamp(max=0)
    return torch.where(alive, scores, lowest * 1.01 - torch.finfo(scores.dtype).tiny)

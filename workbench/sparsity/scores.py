"""What matters in a weight: the parts that methods take as `score`, `drop` and `grow`.

A part is a name from `BY_NAME`, or a function. A function's parameters are filled by name from the
LayerView (`weight`, `grad`, `mask`, `state`, `step`, `generator`, or `layer` for all of it). A
first parameter of another name gets the weight, and a second the gradient.
"""

import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from workbench._errors import InputError, name_of, require_choice
from workbench.sparsity.interface.layer_view import LayerView

Score = str | Callable[..., Tensor]

BY_NAME: dict[str, Callable[..., Tensor]] = {
    "magnitude": lambda weight: weight.abs_(),
    "gradient": lambda grad: grad.abs_(),
    "saliency": lambda weight, grad: weight.mul_(grad).abs_(),
    "random": lambda layer: layer.random(),
}
_FIELDS = ("weight", "grad", "mask", "state", "step", "generator", "layer")


def check_score(option: str, score: Score) -> None:
    if not callable(score):
        require_choice(option, score, BY_NAME)
    _parameters(score)


def needs_gradient(score: Score) -> bool:
    return any(field == "grad" and p.default is p.empty for p, field in _parameters(score))


def lacks_gradient(layer: LayerView, score: Score) -> bool:
    return layer._layer.gradient.dense is None and needs_gradient(score)


def may_read_gradient(score: Score) -> bool:
    fields = ("grad", "layer") if callable(score) else ("grad",)
    return any(field in fields for _, field in _parameters(score))


def evaluate(score: Score, layer: LayerView) -> Tensor:
    given = [(p, layer if f == "layer" else getattr(layer, f)) for p, f in _parameters(score)]
    args = [value for p, value in given if p.kind is p.POSITIONAL_ONLY]
    kwargs = {p.name: value for p, value in given if p.kind is not p.POSITIONAL_ONLY}
    return layer._checked(_function(score)(*args, **kwargs))


def _function(score: Score) -> Callable[..., Tensor]:
    return score if callable(score) else BY_NAME[score]


def _parameters(score: Score) -> list[tuple[inspect.Parameter, str]]:
    """The parameters that we fill, each with the field that it gets. It is asked at every step, and
    only a name is sure to be hashable."""
    return _inspected(score) if callable(score) else _of_name(score)


@functools.cache
def _of_name(name: str) -> list[tuple[inspect.Parameter, str]]:
    return _inspected(name)


def _inspected(score: Score) -> list[tuple[inspect.Parameter, str]]:
    try:
        declared = [*inspect.signature(_function(score)).parameters.values()]
    except ValueError:  # torch's own functions have no signature
        declared = []
    named = [p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    filled = [p for i, p in enumerate(named) if p.default is p.empty or p.name == "grad" or not i]
    if not filled:
        return [(inspect.Parameter("weight", inspect.Parameter.POSITIONAL_ONLY), "weight")]
    for parameter in filled[2:]:
        if parameter.name not in _FIELDS:
            raise InputError(
                f"the score {name_of(score)} takes {parameter.name!r}. "
                f"It can be given {', '.join(_FIELDS)}."
            )
    return [(p, p.name if p.name in _FIELDS else _FIELDS[i]) for i, p in enumerate(filled)]


def demoted(scores: Tensor, alive: Tensor) -> Tensor:
    """The scores, with all that is not `alive` ranked last. They stay finite, to be summed."""
    if alive.all():
        return scores
    lowest = scores.nan_to_num(0).min().clamp(max=0)
    return torch.where(alive, scores, lowest * 1.01 - torch.finfo(scores.dtype).tiny)

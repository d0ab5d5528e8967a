"""What the Sparsifier asks of a method."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from workbench._errors import InputError, name_of
from workbench.patterns import Pattern
from workbench.sparsity.engine.timeline import Timeline
from workbench.sparsity.interface.answers import Backward, Traits
from workbench.sparsity.interface.layer_view import LayerView
from workbench.sparsity.interface.layers import Layers
from workbench.sparsity.interface.score import Score, demoted
from workbench.sparsity.schedules import Constant, Schedule

_Hook = TypeVar("_Hook", bound=Callable[..., Any])


class Method:
    """The base of every method. Override only the hooks that you need: see docs/extending.md.

    Keep options in the method itself, and state in `layer.state`, which is checkpointed.

    Example:
        >>> class Smallest(wb.methods.Method):
        ...     def scores(self, layer):
        ...         return -layer.weight.abs()
        >>> wb.sparsify(nn.Linear(8, 8), method=Smallest()).report()["weight"].sparsity
        0.5
    """

    name: Any = "method"
    """In reports and checkpoints. By default, the name of the class."""
    straight_through = False
    """Keep a dense latent weight, and give it the whole gradient. Otherwise `.grad` is zero outside
    the mask, a pruned weight is lost, and a grown one starts from zero, as its momentum does."""

    def __init_subclass__(cls) -> None:
        if cls.name in ("method", *(base.__name__ for base in cls.__mro__)):
            cls.name = cls.__name__

    # Before anything is pruned

    def traits(self) -> Traits:
        """What kind of method this is. The answer may depend only on its options."""
        return Traits()

    def default_schedule(self) -> Schedule:
        """The schedule to use unless one is given."""
        return Constant() if self.traits().fixed else Constant(refresh_every=1)

    def default_allocation(self) -> str:
        """The name of the allocation to use unless one is given, where the pattern allows it."""
        return "uniform"

    def objection(self, pattern: Pattern) -> str | None:
        """What the method needs instead, if it makes no sense with this pattern."""
        return None

    def setup(self, layers: Layers) -> None:
        """Called once. Refuse here whatever would keep the method from working."""

    def for_dry_run(self) -> "Method":
        """A quicker stand-in, for when a config is only being checked."""
        return self

    # Choosing masks

    def scores(self, layer: LayerView) -> Tensor:
        """What matters: by default, the traits' `score`. `allocation="global"` ranks these."""
        traits = self.traits()
        score = Score(traits.score)
        if not traits.fixed:
            return score(layer) if score.is_ready(layer) else layer.weight.abs_()
        if not score.is_ready(layer):
            raise InputError(f"the score of {layer.name} needs a gradient, and this step had none.")
        return demoted(score(layer), layer.alive)

    def update(self, layer: LayerView) -> Tensor | None:
        """The first mask, and then the next at each refresh. None keeps the last."""
        return layer.choose(self.scores(layer))

    def update_all(self, layers: Layers) -> Iterable[tuple[LayerView, Any]]:
        """Pairs of a layer and its next mask, or a `Reweighted`, for the layers that are due."""
        layers.allocate(self.scores)
        return ((layer, self.update(layer)) for layer in layers)

    def after_update(self, layers: Layers, changed: bool) -> None:
        """Ends the start and each step. `changed` says if a mask has come, gone or moved."""

    def stays_dense(self, layers: Layers) -> bool:
        """Whether to overrule a schedule that asks for sparsity. It is asked once a step."""
        return False

    # Around the optimizer's step

    def before_step(self, layer: LayerView) -> None:
        """Called for each layer that has a gradient, after any clipping. It may change that."""

    def after_step(self, layer: LayerView) -> None:
        """Called for the same layers, once the optimizer has moved their dense weights."""

    def needs_grad(self, layer: LayerView) -> bool:
        """Whether `after_step` will read `layer.grad` in the coming step."""
        return False

    def observe(self, layer: LayerView) -> None:
        """Called after each step that had a finite gradient, which is in `layer.grad`."""

    def rate_clock(self, timeline: Timeline, step: int) -> tuple[int, int]:
        """The steps taken in the present round of the learning rate, and that round's length."""
        return step, timeline.total or 0

    # What a sparse layer computes

    def effective(self, layer: LayerView) -> Tensor | None:
        """The weight that the layer computes with. None stands for the masked weight."""
        return None

    def backward(self, layer: LayerView) -> Backward | None:
        """How the coming backward pass departs from the exact one, if it does."""
        return None

    def finalize(self, layer: LayerView) -> Tensor | None:
        """A weight to mask and ship in place of the effective one."""
        return None


def replayable(hook: _Hook) -> _Hook:
    """Marks a hook that a CUDA graph may record once and then replay in its place.

    Args:
        hook: A `before_step`, `after_step` or `effective` that does the same tensor work at every
            step, and neither reads a tensor's values nor changes `layer.state` after its first.

    Example:
        >>> class Lasso(wb.methods.Method):
        ...     @wb.methods.replayable
        ...     def before_step(self, layer):
        ...         layer.penalize(lambda weight: 1e-4 * weight.abs().sum())
    """
    vars(hook)["replayable"] = True
    return hook


def overridden(method: Method) -> frozenset[str]:
    """The hooks that the method has its own of. The rest need not be called."""
    hooks = {name: hook for name, hook in vars(Method).items() if callable(hook)}
    found = {name: getattr(getattr(method, name), "__func__", None) for name in hooks}
    return frozenset(name for name in hooks if found[name] is not hooks[name])


@dataclass(frozen=True)
class FromFunction(Method):
    """A user's function, as `update`."""

    function: Callable[[LayerView], Tensor | None]

    @property
    def name(self) -> str:
        return name_of(self.function)

    def update(self, layer: LayerView) -> Tensor | None:
        return self.function(layer)

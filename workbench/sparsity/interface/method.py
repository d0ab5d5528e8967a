"""What the Sparsifier asks of a method. The names with no underscore are public."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from workbench._errors import name_of
from workbench.nn.ops.backward import BackwardRule
from workbench.patterns import Pattern
from workbench.sparsity.engine.sparse_param import SparseParam, refresh_by_magnitude
from workbench.sparsity.engine.timeline import Timeline
from workbench.sparsity.interface.layer_view import LayerView
from workbench.sparsity.schedules import Constant, Schedule
from workbench.sparsity.selection import allocation


class Reweighted(NamedTuple):
    """A mask, with new values for the weights that stay."""

    mask: Tensor
    values: Tensor


Chosen = Iterable[tuple[SparseParam, Tensor | Reweighted | None]]


class Method:
    """Subclass it, and override `scores` or `update`. Keep state in `layer.state`, which is
    checkpointed, and only options in the method itself."""

    name: Any = "method"
    """In reports and checkpoints. By default, the name of the class."""
    straight_through = False
    """Keep a dense latent weight, and give it the whole gradient. Otherwise `.grad` is zero outside
    the mask, a pruned weight is lost, and a grown one starts from zero, as its momentum does."""

    def __init_subclass__(cls) -> None:
        if cls.name in ("method", *(base.__name__ for base in cls.__mro__)):
            cls.name = cls.__name__

    def default_schedule(self) -> Schedule:
        return Constant(refresh_every=1)

    def scores(self, layer: LayerView) -> Tensor:
        """What matters. `allocation="global"` ranks these across the layers."""
        return layer.weight.abs_()

    def update(self, layer: LayerView) -> Tensor | None:
        """The first mask, and then the next whenever the schedule refreshes. None keeps the
        last."""
        return layer.choose(self.scores(layer))

    def observe(self, layer: LayerView) -> None:
        """Called after every optimizer step that had a gradient, before any `update`."""

    _prunes = True
    _moves = True  # it chooses again at each refresh, and not only when the sparsity changes
    _joint = False  # it looks at the whole model at once
    _takes_pruning_func = False

    @property
    def _needs_optimizer(self) -> bool:
        return self.straight_through

    @property
    def _reads_gradient(self) -> bool:
        """Whether `update` may."""
        return True

    @property
    def _observes(self) -> bool:
        return type(self).observe is not Method.observe

    def _objection(self, pattern: Pattern) -> str | None:
        """What it needs, if it makes no sense under this pattern."""
        return None

    def _check(self, layers: Sequence[SparseParam]) -> None:
        """Refuses whatever else would keep it from working."""

    def _in_rehearsal(self) -> "Method":
        """What stands in while a config is only being checked, if this takes long to choose."""
        return self

    def _waits(self, layers: Sequence[SparseParam]) -> bool:
        """Whether to stay dense, whatever the schedule says."""
        return False

    def _choose(self, layers: Sequence[SparseParam]) -> Chosen:
        """The next masks, as stacks."""
        self._allocate(layers)
        return ((layer, self.update(LayerView(layer))) for layer in layers)

    def _allocate(self, layers: Sequence[SparseParam]) -> None:
        if ranked := [layer for layer in layers if layer.ranked_globally]:
            views = map(LayerView, ranked)
            allocation.share_out(ranked, [view._checked(self.scores(view)) for view in views])

    def _narrowed(self, layer: LayerView, mask: Tensor) -> Tensor:
        return mask

    def _is_plain_magnitude(self, layer: SparseParam) -> bool:
        """Whether `update` comes to keeping the largest weights, so that the next can stand in."""
        return False

    def _refresh_by_magnitude(self, layers: Sequence[SparseParam]) -> None:
        """This one also does `_effective`, as keeping those weights as they are."""
        refresh_by_magnitude(layers, prune=True)

    def _effective(self, layer: SparseParam) -> Tensor | None:
        """From the dense weight in the parameter. None stands for the masked weight."""
        return None

    def _leaks(self, layer: SparseParam) -> str | None:
        """Why the effective weight is not zero outside the mask, if it is not."""
        return None

    def _backward_rule(self, layer: SparseParam) -> BackwardRule | None:
        return None

    def _backward_rules(self, layers: Sequence[SparseParam]) -> list[BackwardRule | None]:
        """The same for several sparse layers, where they can share the work."""
        return [self._backward_rule(layer) for layer in layers]

    def _changes_backward(self, layer: SparseParam) -> bool:
        """Whether there will be a backward rule."""
        return False

    def _wants_gradient(self, layer: SparseParam) -> bool:
        """Whether `_after_step` will read the dense gradient of the coming step."""
        return False

    def _before_step(self, layer: SparseParam, grad_scale: float) -> None:
        """The gradient is complete, and still multiplied by `grad_scale`."""
        if layer.sparse:
            layer.expose()

    def _after_step(self, layer: SparseParam) -> None:
        """The parameter holds the dense weight, just updated."""

    def _after_masks(self, layers: Sequence[SparseParam], changed: bool) -> None:
        """At the start and after each step. changed: some mask has come, gone or moved."""

    def _finalize(self, layer: SparseParam) -> None:
        """Leaves in a sparse layer's parameter what is to be shipped."""

    def _rate_clock(self, timeline: Timeline, step: int, total_steps: int) -> tuple[int, int]:
        return step, total_steps


@dataclass(frozen=True)
class FromFunction(Method):
    """A user's function, as `update`."""

    function: Callable[[LayerView], Tensor | None]

    @property
    def name(self) -> str:
        return name_of(self.function)

    def update(self, layer: LayerView) -> Tensor | None:
        return self.function(layer)

"""The records that a method's hooks return."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What `Method.traits` returns: the kind of method, so that no work is done for nothing.

    Args:
        score: What the default `scores` ranks by: anything that `Score` takes.
        fixed: Masks are chosen only when the sparsity changes, and a zero weight stays zero.
        together: The masks of all the optimizers' layers are chosen at once.
        reads_grad: Whether choosing a mask reads `layer.grad`. By default it does if the score
            does, or if the method has its own `scores`, `update` or `update_all`.
        needs_optimizer: It makes no sense without one, as no straight-through method does.
        takes_pruning_func: A layer's registered `pruning_func` may choose in its place.
        leak: Why what `effective` returns is not zero outside the mask. It then runs dense.
        rewinds: It takes the model back to earlier weights, so channels cannot be reordered later.
        finds_sparsity: It takes no target, and a layer's sparsity is whatever its mask has.
        prunes: False for a baseline that only watches.

    Example:
        >>> class Random(wb.methods.Method):
        ...     def traits(self):
        ...         return wb.methods.Traits(score="random", fixed=True)
    """

    score: str | Callable[..., Tensor] = "magnitude"
    fixed: bool = False
    together: bool = False
    reads_grad: bool | None = None
    needs_optimizer: bool = False
    takes_pruning_func: bool = False
    leak: str | None = None
    rewinds: bool = False
    finds_sparsity: bool = False
    prunes: bool = True


@dataclass(frozen=True, kw_only=True)
class Backward:
    """What `Method.backward` returns. Linear layers and convolutions follow it, on any back end.

    Args:
        mask: The input gradient sees only these of the effective weights.
        prune_outputs: Instead, it sees the largest that the N:M pattern allows along the outputs.
        order: The order in which `prune_outputs` groups the outputs, as indices.
        mvue: The weight gradient is an unbiased estimate from a 2:4 output gradient.

    Example:
        >>> class SparseBothWays(wb.methods.Method):
        ...     def backward(self, layer):
        ...         return wb.methods.Backward(prune_outputs=True)
    """

    mask: Tensor | None = None
    prune_outputs: bool = False
    order: Tensor | None = None
    mvue: bool = False


@dataclass(frozen=True)
class Reweighted:
    """What `Method.update_all` gives in place of a mask, to change the weights that stay too.

    Args:
        mask: The next mask.
        values: The new weight. It is written only once every layer's mask has been checked.

    Example:
        >>> class Doubled(wb.methods.Method):
        ...     def update_all(self, layers):
        ...         for layer in layers:
        ...             yield layer, wb.methods.Reweighted(self.update(layer), 2 * layer.weight)
    """

    mask: Tensor
    values: Tensor

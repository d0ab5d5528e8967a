"""What a layer remembers between calls, and what passes between it and its Sparsifier."""

from typing import Any

import torch
from torch import Tensor

from workbench._internals.torch import base, gradient_hooks, version, will_accumulate
from workbench.backends.layer_kernels import Fixed
from workbench.nn.arguments import Backward, OpArgs
from workbench.nn.dispatch.prepare import Choices, prepare
from workbench.nn.dispatch.prepared import PreparedOp
from workbench.nn.slicing.plan import describe

_OPS_KEPT = 32


class DispatchCache:
    """A deep copy or a pickle of a module has no Sparsifier, and so gets a blank one."""

    def __init__(self, parameter: Any = None, packs_once: bool = False) -> None:
        self.parameter, self.packs_once = parameter, packs_once
        self.mask: Tensor | None = None  # set while nobody will read `.grad` outside it
        # For reports: the largest call outside a compiled graph, in training if any was.
        self.largest: PreparedOp | None = None
        self.kind = ""  # the pattern and the rough sparsity that `choices` were made for
        self.choices: Choices = {}
        self._rank = False, 0
        self._ops: dict[tuple[Any, ...], PreparedOp] = {}
        self._fixed: tuple[tuple[Any, ...], Fixed] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DispatchCache, ()

    def start_over(self, kind: str, choices: Choices) -> None:
        self.kind, self.choices, self._ops = kind, choices, {}

    def prepare(
        self, x: Tensor, weight: Tensor, args: OpArgs, backward: Backward, packed_once: bool
    ) -> PreparedOp:
        if self is UNCACHED:
            return prepare(x, weight, args, backward, packed_once, {})
        layouts = x.shape, x.stride(), weight.shape, weight.stride()
        key = args, backward.flags(), packed_once, layouts, x.dtype, weight.dtype, x.is_cpu
        if (op := self._ops.get(key)) is None:
            op = prepare(x, weight, args, backward, packed_once, self.choices, self.kind)
            if len(self._ops) == _OPS_KEPT:
                self._ops.clear()
            if op.kernels.serves_again:
                self._ops[key] = op
        if op is not (old := self.largest):
            rank = backward.training, op.shape.tokens
            stale = old is None or (old.args.backend, old.args.rule) != (args.backend, args.rule)
            if stale or rank >= self._rank:
                self.largest, self._rank = op, rank
        return op

    def is_frozen(self, weight: Tensor) -> bool:
        """Of the parameter, or of its whole transpose."""
        parameter = self.parameter
        if torch.compiler.is_compiling() or parameter is None or parameter.requires_grad:
            return False
        is_whole = weight.numel() == parameter.numel()
        return weight is parameter or (is_whole and base(weight) is parameter)

    def fixed(self, op: PreparedOp, weight: Tensor) -> Fixed:
        """The product by the parameter, packed again only if torch has seen it change."""
        writes = 0 if self.parameter.is_inference() else version(self.parameter)
        kind = op.kernels.name, op.kernels.casts_weight, op.args, weight.dtype
        key = *kind, self.parameter.data_ptr(), writes
        if self._fixed is None or self._fixed[0] != key:
            self._fixed = key, op.kernels.fixed(weight.detach(), op.args.transposed)
        return self._fixed[1]

    def mask_for(self, weight: Tensor) -> Tensor | None:
        """For the parameter, or for a view of it that only our own module has seen. None for a
        weight that stands in for the parameter, as in `functional_call`."""
        mask, parameter = self.mask, self.parameter
        if mask is None or not torch.is_grad_enabled() or weight.device != mask.device:
            return None
        if weight is parameter:
            return mask
        if torch.compiler.is_compiling() or parameter is None or base(weight) is not self.parameter:
            return None
        watched = weight.grad_fn is None or weight.retains_grad or gradient_hooks(weight)
        if watched or mask.stride() != parameter.stride():
            return None
        offset = mask.storage_offset() + weight.storage_offset() - parameter.storage_offset()
        return mask.as_strided(weight.shape, weight.stride(), offset)

    def only_accumulates(self) -> bool:
        """In a backward pass: whether the gradient goes into `.grad` unseen. Through
        `torch.autograd.grad` or a hook of the user's own it must be whole, as on stock torch."""
        for hook in gradient_hooks(self.parameter):
            if not hasattr(hook, "ignores_gradient"):
                return False
        return self.parameter.requires_grad and will_accumulate(self.parameter)

    def describe_plan(self, swapped: bool = False) -> str:
        if (op := self.largest) is None or not op.args.slices:
            return "slices planned for each input"
        return describe(op.shape, op.args, op.plan, op.scratch, swapped)


UNCACHED = DispatchCache()

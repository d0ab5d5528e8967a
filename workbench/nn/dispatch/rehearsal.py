"""One pass of a layer on stand-in operands, for `auto` to time."""

from collections.abc import Callable

import torch
from torch import Tensor

from workbench.backends.layer_kernels import STOCK, LayerKernels
from workbench.native.conv_shape import ConvShape
from workbench.nn.arguments import Backward, OpArgs
from workbench.nn.dispatch.prepared import PreparedOp, empty, memory_format
from workbench.nn.modes import without_autocast

Results = dict[str, Tensor]


class Rehearsal:
    """Of a `part` of an operation. `fill` gives values to the input and the output's gradient."""

    def __init__(
        self,
        op: PreparedOp,
        part: ConvShape,
        x: Tensor,
        weight: Tensor,
        backward: Backward,
        packed_once: bool,
        fill: Callable[[Tensor], Tensor],
    ) -> None:
        def cut(tensor: Tensor) -> Tensor:
            by_group = tensor.unflatten(0, (part.groups, -1))
            return by_group[:, : part.outputs, : part.inputs].flatten(0, 1)

        self._args, self._shape, self._packed_once = op.args, part, packed_once
        form, self._weight = memory_format(x, weight), cut(weight.detach())
        self._x, self._dy = (fill(empty(sizes, x, form)) for sizes in op.args.ends(part))
        kept, mask = (None if t is None else cut(t) for t in (backward.kept, backward.mask))
        self._backward = backward._replace(kept=kept, mask=mask)
        self.can_be_stock = op.is_direct and backward.mask is backward.seed is None

    def on(self, kernels: LayerKernels) -> Callable[[], Results]:
        shape, x, dy, backward = self._shape, self._x, self._dy, self._backward
        args = OpArgs(self._args.backend, self._args.rule, transposed=self._args.transposed)
        trial, weight = PreparedOp(args, shape, kernels), self._weight
        if self._packed_once:
            weight = trial.taken(weight, x)
            fixed = kernels.fixed(weight, args.transposed)
            return lambda: {"output": trial.fixed_output(fixed, x, weight, None)}
        plain = kernels is STOCK and self.can_be_stock and not args.transposed
        if plain and shape.kernel and backward.of_input and backward.of_weight:
            return self.stock  # which makes both gradients at once, and so faster

        def work() -> Results:
            taken = trial.taken(weight, x)
            y = trial.output(x, taken, None)
            dx = trial.input_gradient(dy, x, taken, backward) if backward.of_input else None
            dweight = trial.weight_gradient(dy, x, taken, backward) if backward.of_weight else None
            return self._named(y, dx, dweight)

        return work

    def stock(self) -> Results:
        """The operators that a stock layer and its autograd would call, and nothing of ours."""
        x, dy = self._x, self._dy
        of_input, of_weight = self._backward.of_input, self._backward.of_weight
        with without_autocast(x.device):
            weight = self._weight.to(x.dtype)
            if weight.ndim == 2:
                y, dx = torch.nn.functional.linear(x, weight), dy @ weight if of_input else None
                return self._named(y, dx, dy.T @ x if of_weight else None)
            y = torch.convolution(x, weight, None, *self._args.for_torch())
            if not self._backward.training:
                return {"output": y}
            dx, dweight, _ = torch.ops.aten.convolution_backward(
                dy, x, weight, None, *self._args.for_torch(), [of_input, of_weight, False]
            )
            return self._named(y, dx if of_input else None, dweight if of_weight else None)

    def as_read(self, results: Results) -> Results:
        """Without the part of the weight gradient that nobody reads, which may hold anything."""
        if (kept := self._backward.kept) is None or "weight gradient" not in results:
            return results
        return results | {"weight gradient": torch.where(kept, results["weight gradient"], 0)}

    def _named(self, y: Tensor, dx: Tensor | None, dweight: Tensor | None) -> Results:
        dweight = None if dweight is None else dweight.to(self._weight.dtype)
        named = {"output": y, "input gradient": dx, "weight gradient": dweight}
        return {name: tensor for name, tensor in named.items() if tensor is not None}

"""One pass of a layer on stand-in operands, for `auto` to time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.backends.layer_kernels import STOCK, LayerKernels, stock_gradients
from workbench.native.conv_shape import ConvShape
from workbench.nn.dispatch.prepared import Backward, PreparedOp, empty, memory_format
from workbench.nn.ops.arguments import OpArgs
from workbench.nn.ops.modes import without_autocast

Results = dict[str, Tensor]


class GradFlags(NamedTuple):
    """What is wanted of a call, beyond its output."""

    of_input: bool
    of_weight: bool
    sampled: bool = False
    estimated: bool = False
    packed_once: bool = False

    @property
    def training(self) -> bool:
        return self.of_input or self.of_weight


class Rehearsal:
    """Of the part `p` of a job. `fill` gives values to the input and to the output's gradient."""

    def __init__(
        self,
        job: PreparedOp,
        p: ConvShape,
        x: Tensor,
        weight: Tensor,
        call: GradFlags,
        rule: Backward,
        fill: Callable[[Tensor], Tensor],
    ) -> None:
        def part(tensor: Tensor) -> Tensor:
            return tensor.unflatten(0, (p.groups, -1))[:, : p.outputs, : p.inputs].flatten(0, 1)

        self._job, self._p, self._call = job, p, call
        shapes = (p.input_shape, p.output_shape)[:: -1 if job.spec.transposed else 1]
        self._x, self._dy = (fill(empty(shape, x, memory_format(x, weight))) for shape in shapes)
        self._weight = part(weight.detach())
        kept, mask = (None if t is None else part(t) for t in (rule.kept, rule.mask))
        self._rule = Backward(kept, mask, rule.seed)
        self.can_be_stock = job.is_direct and rule.mask is rule.seed is None

    def on(self, layer_kernels: LayerKernels) -> Callable[[], Results]:
        p, x, dy, call, rule = self._p, self._x, self._dy, self._call, self._rule
        none, transposed = (0,) * len(p.kernel), self._job.spec.transposed
        spec = OpArgs(*self._job.spec[:2], transposed=transposed, before=none, after=none)
        trial, weight = PreparedOp(spec, p, layer_kernels), self._weight
        if call.packed_once:
            weight = trial.taken(weight, x)
            fixed = layer_kernels.fixed(weight, transposed)
            return lambda: {"output": trial.fixed_output(fixed, x, weight, None)}
        plain = layer_kernels is STOCK and self.can_be_stock and not transposed
        at_once = plain and p.kernel and call.of_input and call.of_weight

        def work() -> Results:
            taken = trial.taken(weight, x)
            y, dx, dweight = trial.output(x, taken, None), None, None
            if at_once:
                return self._named(y, *stock_gradients(p, dy, x, taken))
            if call.of_input:
                dx = trial.input_gradient(dy, x, taken, rule)
            if call.of_weight:
                dweight = trial.weight_gradient(dy, x, taken, rule)
            return self._named(y, dx, dweight)

        return work

    def stock(self) -> Results:
        """The operators that a stock layer and its autograd would call, and nothing of ours."""
        x, dy, spec, (of_input, of_weight) = self._x, self._dy, self._job.spec, self._call[:2]
        with without_autocast(x.device):
            weight = self._weight.to(x.dtype)
            if weight.ndim == 2:
                y = torch.nn.functional.linear(x, weight)
                return self._named(
                    y, dy @ weight if of_input else None, dy.T @ x if of_weight else None
                )
            axes = spec.stride, spec.before, spec.dilation
            geometry = *axes, spec.transposed, spec.output_padding, spec.groups
            y = torch.convolution(x, weight, None, *geometry)
            if not self._call.training:
                return {"output": y}
            dx, dweight, _ = torch.ops.aten.convolution_backward(
                dy, x, weight, None, *geometry, [of_input, of_weight, False]
            )
            return self._named(y, dx if of_input else None, dweight if of_weight else None)

    def as_read(self, results: Results) -> Results:
        """Without the part of the weight gradient that nobody reads, which may hold anything."""
        if (kept := self._rule.kept) is None or "weight gradient" not in results:
            return results
        return results | {"weight gradient": torch.where(kept, results["weight gradient"], 0)}

    def _named(self, y: Tensor, dx: Tensor | None, dweight: Tensor | None) -> Results:
        dweight = None if dweight is None else dweight.to(self._weight.dtype)
        named = {"output": y, "input gradient": dx, "weight gradient": dweight}
        return {name: tensor for name, tensor in named.items() if tensor is not None}

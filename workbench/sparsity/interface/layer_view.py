"""One layer, as a method sees it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from workbench._errors import InputError
from workbench.nn import CompressedLinear
from workbench.patterns import NM, Pattern, Unstructured
from workbench.patterns._adjustable import Units
from workbench.patterns._protocol import is_adjustable
from workbench.patterns._ranking import finite
from workbench.patterns._stack import from_rows
from workbench.sparsity.calibration import inputs
from workbench.sparsity.calibration.stand_ins import block_of
from workbench.sparsity.compressed.draws import Draws
from workbench.sparsity.compressed.lazy import LazyMatrix
from workbench.sparsity.compressed.param import CompressedParam
from workbench.sparsity.engine import optimizers, shards
from workbench.sparsity.engine.sparse_param import SparseParam
from workbench.sparsity.engine.timeline import Timeline


class LayerView:
    """What a method's hooks get as `layer`. Methods do not make one themselves.

    Every tensor is a copy of shape (..., outputs, reduction), whatever the kind of layer and
    however it is sharded. To change the layer, call one of the methods. Those of a
    `CompressedLinear` are worked out only as they are needed: see docs/sparse-storage.md.

    Example:
        >>> def positive(layer):
        ...     return layer.choose(layer.weight)
        >>> wb.sparsify(nn.Linear(8, 8), method=positive).report()["weight"].sparsity
        0.5
    """

    def __init__(self, layer: SparseParam) -> None:
        self._param = layer
        self.name = layer.name
        """The parameter's name."""
        self.step = layer.step
        """The number of optimizer steps taken."""
        self.total_steps = layer.context.timeline.total
        """The length of the run, or None."""
        self.first = not layer.sparse
        """Whether the layer is dense, and so has no mask to go on from."""
        self.state: dict[str, Any] = layer.state
        """The method's own, for this layer. It is part of the Sparsifier's `state_dict`."""
        self.experts = layer.experts
        """How many experts a mixture has, along the first dimension. 0 for any other layer."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LayerView) and other._param is self._param

    def __hash__(self) -> int:
        return hash(self._param)

    # What there is to see

    @property
    def weight(self) -> Tensor:
        """The dense weight. Without `straight_through`, a pruned weight is zero."""
        param = self._param
        if param.gradient.scale is not None:
            param.expose()  # as it is about to be anyway
        dense = param.dense()
        if param.exposed and param.gradient.masked:  # momentum has moved the pruned weights
            param.backend.apply_mask_(dense, param.mask)
        return param.stack(dense)

    @property
    def mask(self) -> Tensor:
        """The mask in force. All true while the layer is dense."""
        mask = self._param.mask
        return self._param.stack(torch.ones_like(mask) if self.first else mask.clone())

    @property
    def alive(self) -> Tensor:
        """The mask, or before the first one the non-zeros. A layer of zeros is all alive."""
        present = self.weight.bool() if self.first else self.mask
        return present if present.any() or not self.first else ~present

    @property
    def grad(self) -> Tensor | None:
        """The dense gradient of the step just taken, or None. In `before_step`, the gradient that
        the optimizer is about to use. Neither carries a GradScaler's factor."""
        param = self._param
        if param.gradient.scale is not None and param.grad is not None:
            return param.stack(param.grad / param.gradient.scale)
        return None if param.gradient.dense is None else param.layout(param.gradient.dense.clone())

    @property
    def shape(self) -> torch.Size:
        """That of every tensor here."""
        return self._param.shape

    @property
    def pattern(self) -> Pattern:
        """The layer's pattern, at the sparsity that the schedule and the allocation give it now."""
        return self._param.pattern

    @property
    def target(self) -> Pattern:
        """The pattern at the end of the schedule."""
        return self._param.target

    @property
    def timeline(self) -> Timeline:
        """The schedule, in whole steps."""
        return self._param.context.timeline

    @property
    def shared(self) -> dict[str, Any]:
        """As `state`, but one for all the layers."""
        return self._param.context.state

    @property
    def resized(self) -> bool:
        """Whether this is the first mask, or the sparsity that is due has just changed."""
        return self.first or self.timeline.changes(self.step, self.target)

    @property
    def block(self) -> str:
        """The name of the numbered block that holds the layer, or else of the layer's module."""
        return block_of(self._param)

    @property
    def input_norms(self) -> Tensor:
        """For each weight, the L2 norm of its input over all the calibration tokens. The blocks
        before this one have the masks that were just chosen for them."""
        norms = self._inputs(inputs.energy).sqrt().repeat_interleave(self.shape[-2], dim=0)
        return from_rows(norms, self.shape, channels_last=True)

    @property
    def input_gram(self) -> Tensor:
        """X^T X of the same inputs, as (reduction, reduction). A convolution has one for each
        group, in the order of `rows(..., channels_last=True)`."""
        gram = self._inputs(inputs.gram).clone()
        return gram[0] if len(self.shape) == 2 else gram

    @property
    def is_last(self) -> bool:
        """Whether this is the last weight of the model, which is usually its head."""
        model = self._param.context.model
        stored = {own.weight for own in model.modules() if isinstance(own, CompressedLinear)}
        weights = [p for p in model.parameters() if p.ndim > 1 or p in stored]
        return self._param.parameter is weights[-1]

    @property
    def generator(self) -> torch.Generator:
        """On the CPU. It follows from the seed, the layer and the step, so every rank agrees."""
        return self._draws.generator()

    @functools.cached_property
    def _draws(self) -> Draws:
        seed = self._param.context.seed_for(self.name, self.step)
        return Draws(torch.Generator().manual_seed(seed))

    def random(self) -> Tensor:
        """Uniform scores from `generator`."""
        if isinstance(param := self._param, CompressedParam):
            anywhere = not isinstance(self.pattern, NM)
            return LazyMatrix(self._draws.scores(param.space, param.positions, anywhere))
        draws = torch.rand(self.shape, generator=self.generator, dtype=torch.float32, device="cpu")
        return draws.to(self._param.device)

    def from_parameter(self, tensor: Tensor) -> Tensor:
        """A view, in this layer's shape, of a tensor that has the parameter's own."""
        param = self._param
        return param.stack(tensor) if isinstance(param, CompressedParam) else param.layout(tensor)

    def to_parameter(self, tensor: Tensor) -> Tensor:
        """The inverse of `from_parameter`. It may be a copy, and autograd follows it."""
        parameter = self._param.parameter
        if isinstance(self._param, CompressedParam):
            return self._param.unstack(tensor)
        if self._param.is_matrix:
            return tensor
        if shards.is_sharded(parameter):
            whole = tensor.new_empty(parameter.shape)
        else:
            whole = torch.empty_like(parameter, dtype=tensor.dtype)
        self.from_parameter(whole).copy_(tensor)
        return whole

    # Making masks

    def choose(self, scores: Tensor) -> Tensor:
        """The mask of the highest scores that `pattern` allows: in a mixture, for each expert."""
        return self._param.choose(self._scores(scores), by_sign=True)

    def drop(self, mask: Tensor, scores: Tensor, fraction: float) -> Tensor:
        """The mask without the lowest-scoring `fraction` of its weights, blocks or channels."""
        if isinstance(self._param, CompressedParam):
            return self._param.drop(mask, self._scores(scores), fraction)
        units = self.pattern if isinstance(self.pattern, Units) else Unstructured()
        live = units._pool(mask).bool()
        count = int(torch.count_nonzero(live))
        count -= math.floor(fraction * count + 1e-9)
        stay = self._param.backend.top(units._pool(self._scores(scores)), count, among=live)
        return units._spread(stay, mask.shape)

    def grow(self, mask: Tensor, scores: Tensor, count: int) -> Tensor:
        """The mask filled up to `count` weights, where the pattern allows and scores are highest.
        An N:M pattern is filled up whatever the count."""
        pattern, backend, scores = self.pattern, self._param.backend, self._scores(scores)
        if isinstance(self._param, CompressedParam):
            return self._param.grow(mask, scores, count)
        if isinstance(pattern, Unstructured):
            free, room = ~pattern._pool(mask), count - int(torch.count_nonzero(mask))
            grown = backend.top(pattern._pool(finite(scores)), max(0, room), among=free)
            return mask | pattern._spread(grown, mask.shape)
        if is_adjustable(pattern):
            pattern = pattern.at(1 - count / mask.numel())
        ranked = finite(scores, mask.numel()).masked_fill_(mask, math.inf)
        return backend.choose(ranked, pattern, by_sign=True)

    def soft_threshold(self, scale: float = 1.0) -> Tensor:
        """The kept weights, each shrunk by the largest magnitude that its group prunes, times
        `scale`. A group is M weights under N:M, a row under `fan_in`, and else the layer."""
        param = self._dense_only("soft_threshold")
        weight = param.stack(param.weight if param.exposed else param.dense())
        return param.backend.soft_threshold(weight, param.stack(param.mask), self.target, scale)

    # Changing the weight and its gradient

    def set_weight(self, weight: Tensor) -> None:
        """Replaces the dense weight."""
        values = self._own(weight, "weight")
        self._param.expose()
        self._param.weight.copy_(values)

    def set_grad(self, grad: Tensor) -> None:
        """In `before_step`: replaces the gradient that the optimizer is about to use."""
        param, (own, scale) = self._param, self._pending("set_grad")
        own.copy_(self._own(grad, "gradient")).mul_(scale)
        if param.gradient.masked:
            param.backend.apply_mask_(own, param.mask)

    def penalize(self, penalty: Callable[[Tensor], Tensor]) -> None:
        """In `before_step`: as if `penalty(dense weight)` had been added to the loss."""
        own, scale = self._pending("penalize")
        self._dense_only("penalize")
        with torch.enable_grad():
            weight = self.weight.requires_grad_()
            (grad,) = torch.autograd.grad(penalty(weight), weight)
        self.set_grad(grad + self._param.stack(own / scale))

    def decay_pruned(self, decay: float) -> None:
        """In `before_step`: adds `decay` times the pruned latent weights to the gradient."""
        param, (_, scale) = self._param, self._pending("decay_pruned")
        if param.written is None:
            param.expose(decay * scale)
        else:
            self.penalize(
                lambda weight: decay / 2 * weight.masked_fill(self.mask, 0).square().sum()
            )

    def learn(
        self, key: str, grad: Tensor | Sequence[Tensor], lr: float | None = None, **options: Any
    ) -> None:
        """Trains `state[key]`, a tensor or a list of them, by one step of Adam at the rate `lr`.
        With no `lr`, it trains as the layer's own weight does, but for these optimizer options."""
        values = self.state[key]
        if isinstance(values, Tensor):
            grad, values = [torch.as_tensor(grad).to(values)], [values]
        if self.skipped:
            return
        if lr is not None:
            optimizers.adam_step(values, list(grad), self.state.setdefault(f"{key}.adam", []), lr)
        else:
            state = self.state.setdefault(f"{key}.optimizer", [{} for _ in values])
            optimizers.step_like(self.optimizer, self.param_group | options, values, grad, state)

    # The optimizer

    @property
    def optimizer(self) -> Optimizer | None:
        """The one that updates this layer."""
        return self._param.optimizer()

    @property
    def param_group(self) -> dict[str, Any]:
        """That optimizer's options for this layer, such as `lr`."""
        return optimizers.group_of(self.optimizer, self._param.parameter)

    @property
    def skipped(self) -> bool:
        """Whether a GradScaler has the optimizer skip this step. Asking waits for a GPU."""
        return bool(getattr(self.optimizer, "found_inf", None))

    def optimizer_state(self, key: str) -> Any:
        """An entry of the optimizer's state for this layer, such as "exp_avg", or None."""
        param = self._param
        own = optimizers.entrywise_state(self.optimizer, param.parameter)
        if key in own:
            return param.stack(own[key].clone())
        return optimizers.state_of(self.optimizer, param.parameter).get(key)

    def set_optimizer_state(self, key: str, value: Tensor) -> None:
        """Replaces an entry of that state which has a value for each weight."""
        own = optimizers.entrywise_state(self.optimizer, self._param.parameter)
        if key not in own:
            raise InputError(
                f"the optimizer's state for {self.name} has no {key!r} with a value for each "
                f"weight. It has: {', '.join(own) or 'none yet'}."
            )
        own[key].copy_(self._own(value, key))

    def _inputs(self, summarise: Callable[[Tensor], Tensor]) -> Tensor:
        if (own := self._param.context.inputs) is None:
            raise InputError("a layer's inputs can be read only while its mask is being chosen.")
        return own.sum_for(self._param, summarise)

    def _dense_only(self, caller: str) -> SparseParam:
        if isinstance(self._param, CompressedParam):
            raise InputError(f"layer.{caller} needs a dense weight, and {self.name} is compressed.")
        return self._param

    def _pending(self, caller: str) -> tuple[Tensor, float]:
        grad, scale = self._param.grad, self._param.gradient.scale
        if grad is None or scale is None:
            raise InputError(f"layer.{caller} works only in a method's before_step.")
        return grad, scale

    def _checked(self, tensor: Any, what: str) -> Tensor:
        if not isinstance(tensor, Tensor) or tensor.shape != self.shape:
            raise InputError(f"the {what} of {self.name} must be a {tuple(self.shape)} tensor.")
        return tensor.detach().to(self._param.device)

    def _scores(self, given: Any) -> Tensor:
        scores = self._checked(given, "score")
        return scores if scores.is_floating_point() else scores.double()

    def _own(self, tensor: Any, what: str) -> Tensor:
        """This rank's part, in the parameter's shape. It may share the tensor's memory."""
        return self._param.unstack(self._checked(tensor, what), spare=True)

"""Runs the model on the user's batches with other weights, and leaves no trace on it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from workbench._calling import called
from workbench._errors import InputError, require_type
from workbench._internals.huggingface import one_expert_at_a_time
from workbench._internals.torch import buffer_table, parameter_table, tree_leaves, tree_map_only
from workbench.nn.modules.accelerated import as_stock
from workbench.nn.modules.adapters import without_adapters

if TYPE_CHECKING:
    from workbench.sparsity.engine.sparse_param import SparseParam

LossFn = Callable[[nn.Module, Any], Tensor]


class Calibration:
    def __init__(
        self, model: nn.Module, batches: Any, loss_fn: LossFn | None, example_inputs: Any, seed: int
    ) -> None:
        require_type("calibration", batches, Iterable | None, "an iterable of batches")
        if loss_fn is not None and not callable(loss_fn):
            raise InputError(f"loss_fn must be a function of (model, batch), not {loss_fn!r}.")
        wrapped = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
        self.model: Any = model.module if wrapped else model
        self.loss_fn, self.example_inputs, self._seed = loss_fn, example_inputs, seed
        self.given = batches is not None
        self._source = [batches] if isinstance(batches, Tensor | Mapping) else batches
        self._batches: list[Any] = []

    def require(self, whose: str, loss: bool = True) -> None:
        if not self.given or (loss and self.loss_fn is None):
            wanted = "calibration (a list of batches)"
            wanted += " and loss_fn(model, batch)" if loss else ""
            raise InputError(f"{whose} looks at data, so it needs {wanted}.")
        if not self.batches():
            raise InputError("calibration holds no batch.")

    def batches(self) -> list[Any]:
        """Read once, since a generator can be read only once."""
        if self._source is not None:
            self._batches, self._source = list(self._source), None
        return self._batches

    def run(self, batch: Any) -> Any:
        """The loss. With no loss_fn, the output for a batch that is, or begins with, the input."""
        if self.loss_fn is not None:
            return self.loss_fn(self.model, batch)
        return self.call(batch[0] if isinstance(batch, tuple | list) else batch)

    def call(self, inputs: Any) -> Any:
        return called(self.model, inputs)

    def loss(self, batch: Any) -> Tensor:
        loss = self.run(batch)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise InputError(
                "loss_fn must return a tensor of one value that depends on the weights, "
                f"not {str(loss)[:60]}."
            )
        if not loss.isfinite():
            raise InputError(f"loss_fn gives {loss.item()} on a calibration batch.")
        return loss

    def mean_gradient(
        self, weights: Mapping[SparseParam, Tensor], along: Sequence[Tensor] | None = None
    ) -> list[Tensor]:
        """The loss's gradient at these weights, or its Hessian times `along`, over all batches."""
        leaves = [weight.requires_grad_() for weight in weights.values()]
        with self.trial(), substituted(weights):
            for batch in self.batches():
                loss = self.loss(batch)
                if along:
                    ends = _edges([loss]), _edges(leaves), torch.ones_like(loss)
                    first = torch.autograd.grad(*ends, create_graph=True, allow_unused=True)
                    pairs = ((a, b) for a, b in zip(first, along, strict=True) if a is not None)
                    loss = 0 * loss + sum((a * b).sum().to(loss.device) for a, b in pairs)
                seed = torch.ones_like(loss)
                torch.autograd.backward(_edges([loss]), seed, inputs=_edges(leaves))
        sums = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        return [total.div_(len(self.batches())) for total in sums]

    def forward_on(self, change: Callable[[Tensor], Tensor]) -> Callable[[], list[Tensor]]:
        """Repeats the model's first call, with other tensors in its arguments."""
        calls: list[Any] = []
        handle = self.model.register_forward_pre_hook(
            lambda _, *call: calls.append(call), with_kwargs=True
        )
        with handle, torch.no_grad():
            if self.example_inputs is None:
                self.run(self.batches()[0])
            else:
                self.call(self.example_inputs)
        if not calls:
            raise InputError("loss_fn never calls the model itself, so give example_inputs.")
        args, kwargs = tree_map_only(Tensor, change, calls[0])
        return lambda: [x for x in tree_leaves(self.model(*args, **kwargs)) if torch.is_tensor(x)]

    @contextlib.contextmanager
    def converted(self, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in self.model.modules():
                for table in (parameter_table(module), buffer_table(module)):
                    stack.callback(table.update, dict(table))
                    for name, tensor in table.items():
                        if tensor is not None and tensor.is_floating_point():
                            table[name] = convert(tensor.detach())
            yield

    @contextlib.contextmanager
    def trial(self, evaluating: bool = False) -> Iterator[None]:
        """Buffers, modes and random state are as they were afterwards."""
        modules = list(self.model.modules())
        gpus = sorted({p.device.index for p in self.model.parameters() if p.is_cuda})
        with contextlib.ExitStack() as stack:
            for manager in (
                as_stock(self.model),
                without_adapters(self.model),
                one_expert_at_a_time(self.model),
                torch.random.fork_rng(gpus),
                torch.inference_mode(False),
                torch.enable_grad(),
                _never_reentrant(),
                _unfused(any(isinstance(module, nn.RNNBase) for module in modules)),
            ):
                stack.enter_context(manager)
            torch.default_generator.manual_seed(self._seed)
            for module in modules:
                stack.callback(setattr, module, "training", module.training)
                module.training &= not evaluating
                buffers = buffer_table(module)
                stack.callback(buffers.update, dict(buffers))
                buffers.update({k: b.clone() for k, b in buffers.items() if b is not None})
            yield


def _edges(tensors: Iterable[Tensor]) -> list[GradientEdge]:
    """Given tensors, autograd would set any TorchFunctionMode aside for what it recomputes."""
    return list(map(get_gradient_edge, tensors))


@contextlib.contextmanager
def substituted(weights: Mapping[SparseParam, Tensor]) -> Iterator[None]:
    """`torch.func.functional_call` would end before a backward pass that recomputes."""
    with contextlib.ExitStack() as stack:
        for layer, weight in weights.items():
            for use in layer.uses:
                table = parameter_table(use.module)
                stack.callback(table.__setitem__, use.attribute, table[use.attribute])
                table[use.attribute] = weight
        yield


@contextlib.contextmanager
def _never_reentrant() -> Iterator[None]:
    """Reentrant checkpointing hides its weights from autograd, and allows no second derivative.
    The other kind computes the same. Either runs the model again in the backward pass, so
    `substituted` must last through that."""

    def apply(function: Callable[..., Any], same_random: bool, *inputs: Any) -> Any:
        return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=same_random)

    with mock.patch.object(CheckpointFunction, "apply", apply):
        yield


@contextlib.contextmanager
def _unfused(recurrent: bool) -> Iterator[None]:
    """Fused attention and RNNs hide their products, and cannot be differentiated in every mode."""
    with contextlib.ExitStack() as stack:
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        libraries: Any = (torch.backends.mkldnn, torch.backends.cudnn) if recurrent else ()
        for library in libraries:
            stack.callback(setattr, library, "enabled", library.enabled)
            library.enabled = False
        yield

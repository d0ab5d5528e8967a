"""The second half of a step as one CUDA graph: unscaling, clipping, the optimizer and the masks."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from workbench._errors import TrainingError
from workbench._internals.torch import step_hooks
from workbench.native.gpu import Gpu, Work
from workbench.sparsity.engine import watch
from workbench.sparsity.engine.replay import Refreshed, Replay


class GraphedUpdate:
    """An ordinary step runs eagerly once, is recorded the next time, and is replayed from then on.
    There is a graph for steps that refresh the masks, and one for those that do not."""

    def __init__(self, optimizer: Optimizer, gpu: Gpu) -> None:
        self._optimizer, self._gpu = optimizer, gpu
        self.steps = self.replayed = 0
        self.objection: str | None = None
        self._hooks: Replay | None = None
        self._rates: list[Tensor] = []
        self._grounds: object = None
        self._held: list[Tensor] = []  # so that no other tensor comes to have their addresses
        self._graphs: dict[Refreshed, Work | None] = {}

    def describe(self) -> dict[str, object]:
        counts = {"updates": self.steps, "updates_replayed": self.replayed}
        return {**counts, "updates_eager_because": self.objection}

    def run(self, update: Callable[[], None]) -> None:
        self.steps += 1
        groups, hooks = self._optimizer.param_groups, self._follow_sparsifier()
        self.objection = _objection(self._optimizer) or (hooks.objection if hooks else None)
        if self.objection or (kind := hooks.coming() if hooks else ()) is None:
            return update()
        self._forget_if_moved()
        if kind not in self._graphs:
            self._graphs[kind] = None  # this step compiles the kernels
            return update()
        graph = self._graphs[kind] = self._graphs[kind] or self._record(update)
        for rate, group in zip(self._rates, groups, strict=True):
            rate.fill_(group["lr"])
        graph()
        if hooks:
            hooks.account(kind)
        self.replayed += 1

    def _follow_sparsifier(self) -> Replay | None:
        """Shrinking brings a new one, and a dense rival has none."""
        updater = watch.updater_of(self._optimizer)
        if updater is not (self._hooks and self._hooks.updater):
            self._hooks, self._grounds = Replay(updater) if updater else None, None
        return self._hooks

    def _forget_if_moved(self) -> None:
        """A graph holds addresses, and every option but the learning rate."""
        groups, state = self._optimizer.param_groups, self._optimizer.state
        tensors = [*self._hooks.tensors()] if self._hooks else []
        for parameter in (own for group in groups for own in group["params"]):
            tensors += parameter, parameter.grad, *state.get(parameter, {}).values()
        options = repr([{**group, "params": None, "lr": None} for group in groups])
        grounds = options, [None if own is None else own.data_ptr() for own in tensors]
        if grounds != self._grounds:
            self._grounds, self._graphs = grounds, {}
            self._held = [own.detach() for own in tensors if own is not None]
            self._rates = [torch.zeros((), device=self._gpu.device) for _ in groups]

    def _record(self, update: Callable[[], None]) -> Work:
        try:
            with self._capturable(), self._hooks.recording() if self._hooks else _NO_HOOKS:
                return self._gpu.recorded(update)
        except RuntimeError as error:
            raise TrainingError(
                f"the optimizer's step could not be recorded as a CUDA graph ({error}). "
                "Use trainer.compile=true."
            ) from error

    @contextlib.contextmanager
    def _capturable(self) -> Iterator[None]:
        """Only for the recording, so that checkpoints and callbacks see plain options."""
        with contextlib.ExitStack() as stack:
            for rate, group in zip(self._rates, self._optimizer.param_groups, strict=True):
                changes = {"lr": rate} | ({"capturable": True} if "capturable" in group else {})
                stack.callback(group.update, {key: group[key] for key in changes})
                group.update(changes)
            yield


_NO_HOOKS = contextlib.nullcontext()


def _objection(optimizer: Optimizer) -> str | None:
    """Only these read their rate and count their steps on the device."""
    fused = all(group.get("fused") for group in optimizer.param_groups)
    if not (fused and type(optimizer) in (SGD, Adam, AdamW)):
        return "that needs torch's SGD, Adam or AdamW, with fused=true"
    makers = (getattr(hook, "__module__", None) or "" for hook in step_hooks(optimizer))
    if not all(maker.startswith("workbench.") for maker in makers):
        return "the optimizer has a hook of your own"
    return None

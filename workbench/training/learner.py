"""One training step. Nothing in it waits for a GPU."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from workbench._errors import require_choice
from workbench.backends.cuda import reuse
from workbench.data._source import Batch
from workbench.training.runtime import blocks, cuda_graphs
from workbench.training.runtime.hardware import Hardware
from workbench.training.tasks import Task, samples_in


@dataclass(frozen=True)
class Switches:
    accumulate: int = 1
    activation_checkpointing: bool = False
    compile: bool | str = False
    replicated: bool = False  # by DDP
    ranks: int = 1
    weight: float = 1.0  # this rank's samples, over the mean of all the ranks'


def piece(batch: Batch, index: int, count: int) -> Batch:
    """One of `count` parts, whose sizes differ by one sample at most."""
    if count == 1:
        return batch
    return tree_map_only(Tensor, lambda tensor: tensor.tensor_split(count)[index], batch)


class _Objective(nn.Module):
    """This is what gets compiled and replicated, so that a task sees the model itself."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self._task = model, task

    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        return self._task._measure(self.model, batch)


class Learner:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        task: Task,
        clip_norm: float | None,
        hardware: Hardware,
        switches: Switches | None = None,
    ) -> None:
        self.model, self.optimizer, self.task = model, optimizer, task
        self.clip_norm, self.hardware = clip_norm, hardware
        self.scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self._switches = switches = switches or Switches()
        recomputes = switches.activation_checkpointing
        self._recomputation = blocks.Recomputation(model) if recomputes else None
        if isinstance(switches.compile, str):
            backends = torch.compiler.list_backends(exclude_tags=())
            require_choice(
                "trainer.compile", switches.compile, [*backends, cuda_graphs.CUDA_GRAPHS]
            )
        self.graphs = cuda_graphs.passes_for(switches.compile, model, hardware.gpu, switches.ranks)
        self.follow_model()

    @property
    def unsettled_steps(self) -> int:
        """How many steps come before one that is like all later ones, and may be timed."""
        return cuda_graphs.PASSES_BEFORE_REPLAY if self.graphs else 0

    def follow_model(self) -> None:
        """Call it when the model's shapes have changed."""
        self._objective: Any = _Objective(self.model, self.task)
        if backend := self._switches.compile:
            # Or earlier models would use up the number of compilations that torch allows.
            torch._dynamo.reset_code(_Objective.forward.__code__)
            if backend == cuda_graphs.CUDA_GRAPHS:
                self._objective = torch.compile(self._objective, mode=cuda_graphs.CUDA_GRAPHS)
            else:
                name = "inductor" if backend is True else backend
                self._objective = torch.compile(self._objective, backend=name)
        if self.graphs:
            self.graphs.follow_model()
        if self._switches.replicated:
            self._objective = nn.parallel.DistributedDataParallel(self._objective)

    def backward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Leaves the true gradient in place, and returns the loss and the task's other metrics."""
        self.optimizer.zero_grad()
        # A graph packs for itself, and nothing that it allocates may outlive it.
        shares = self._switches.accumulate > 1 and self.hardware.gpu and not self.graphs
        with reuse.unchanged(self.model.parameters() if shares else ()):
            totals = self._passes(batch)
        self.scaler.unscale_(self.optimizer)
        if self.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_norm, foreach=True)
        return totals.pop("loss"), totals

    def _passes(self, batch: Batch) -> dict[str, Tensor]:
        count, replicated = self._switches.accumulate, self._switches.replicated
        totals: dict[str, Tensor] = {}
        for index in range(count):
            own = piece(batch, index, count)
            share = self._switches.weight * (
                samples_in(own) / samples_in(batch) if count > 1 else 1
            )
            waits = replicated and index < count - 1
            with self._objective.no_sync() if waits else contextlib.nullcontext():
                one_pass = functools.partial(self._pass, own, share)
                metrics = self.graphs.run(one_pass) if self.graphs else one_pass()
            for name, value in metrics.items():
                totals[name] = totals[name] + value if name in totals else value
        return totals

    def _pass(self, batch: Batch, share: float) -> dict[str, Tensor]:
        again, plain = self._recomputation, contextlib.nullcontext()
        with self.hardware.autocast(), again.forward() if again else plain:
            loss, others = self._objective(batch)
        if share != 1:
            loss, others = loss * share, {name: value * share for name, value in others.items()}
        with again.backward() if again else plain:
            self.scaler.scale(loss).backward()
        return {"loss": loss.detach(), **others}

    def update(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def step(self, batch: Batch) -> None:
        self.backward(batch)
        self.update()

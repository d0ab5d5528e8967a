"""One training step. Nothing in it waits for a GPU."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from workbench.data._source import Batch
from workbench.training.hardware import Hardware
from workbench.training.tasks import Task


class Learner:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        task: Task,
        clip_norm: float | None,
        hardware: Hardware,
    ) -> None:
        self.model, self.optimizer, self.task = model, optimizer, task
        self.clip_norm, self.hardware = clip_norm, hardware
        self.scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")

    def backward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Leaves the true gradient in place, and returns the loss and the accuracy."""
        self.optimizer.zero_grad()
        with self.hardware.autocast():
            loss, accuracy = self.task._measure(self.model, batch)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        if self.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_norm, foreach=True)
        return loss.detach(), accuracy

    def update(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def step(self, batch: Batch) -> None:
        self.backward(batch)
        self.update()

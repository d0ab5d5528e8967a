"""A parity case: a constructor, its arguments and inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from workbench.parity_checks.targets import Target
from workbench.parity_checks.trial import Outcome, run_trial


@dataclass(frozen=True)
class Input:
    """Normal numbers, or with `below`, indices."""

    shape: tuple[int, ...]
    below: int | None = None
    channels_last: bool = False

    def make(self) -> Tensor:
        if self.below is not None:
            return torch.randint(self.below, self.shape)
        values = torch.randn(self.shape)
        return values.movedim(1, -1).contiguous().movedim(-1, 1) if self.channels_last else values


@dataclass(frozen=True)
class Case:
    layer: str  # its row in the parity table
    about: str
    constructor: Callable[..., nn.Module]
    arguments: Mapping[str, Any]
    inputs: tuple[Input, ...]
    options: Mapping[str, Any] = field(default_factory=dict)  # for wb.sparsify

    @property
    def name(self) -> str:
        return f"{self.layer}: {self.about}" if self.about else self.layer

    def build(self) -> tuple[nn.Module, tuple[Tensor, ...]]:
        with torch.random.fork_rng([]), torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            return self.constructor(**self.arguments), tuple(x.make() for x in self.inputs)

    def run(self, target: Target) -> Outcome:
        return run_trial(self.name, *self.build(), target, self.options)

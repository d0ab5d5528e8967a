"""The baseline: prunes nothing. Its mask statistics are of the masks that its weights would get."""

from dataclasses import dataclass
from typing import ClassVar

from workbench.sparsity.methods.method import Method


@dataclass(frozen=True)
class Dense(Method):
    name: ClassVar[str] = "dense"
    _prunes: ClassVar[bool] = False

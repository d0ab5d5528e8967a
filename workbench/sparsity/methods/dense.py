"""The baseline: prunes nothing. Its mask statistics are of the masks that its weights would get."""

from dataclasses import dataclass

from workbench.sparsity.interface.method import Method


@dataclass(frozen=True)
class Dense(Method):
    name = "dense"
    _prunes = False

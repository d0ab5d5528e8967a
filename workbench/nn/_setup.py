"""How one weight's product is to be computed."""

from typing import Any, NamedTuple

from workbench.backends import rules
from workbench.nn._backward import BackwardRule
from workbench.nn._link import UNLINKED, Link
from workbench.nn._slicing import Slicing
from workbench.nn._spec import Spec


class Setup(NamedTuple):
    backend: str = "masked"
    rule: str = rules.HELD
    backward: BackwardRule | None = None
    slicing: Slicing | None = None
    link: Link = UNLINKED
    sparse_input: bool = False  # it is the input that holds the zeros, and not the weight

    def spec(self, *geometry: Any) -> Spec:
        slicing = Slicing() if self.slicing is None else self.slicing
        return Spec(self.backend, self.rule, *slicing, *geometry)

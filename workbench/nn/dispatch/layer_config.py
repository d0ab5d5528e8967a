"""How one weight's product is to be computed."""

from typing import Any, NamedTuple

from workbench.backends import rules
from workbench.nn.dispatch.cache import UNLINKED, DispatchCache
from workbench.nn.ops.arguments import OpArgs
from workbench.nn.ops.backward import BackwardRule
from workbench.nn.slicing.request import Slicing


class LayerConfig(NamedTuple):
    backend: str = "masked"
    rule: str = rules.HELD
    backward: BackwardRule | None = None
    slicing: Slicing | None = None
    link: DispatchCache = UNLINKED
    sparse_input: bool = False  # it is the input that holds the zeros, and not the weight

    def spec(self, *geometry: Any) -> OpArgs:
        slicing = Slicing() if self.slicing is None else self.slicing
        return OpArgs(self.backend, self.rule, *slicing, *geometry)

"""How one weight's product is to be computed."""

from typing import Any, NamedTuple

from workbench.backends import rules
from workbench.nn.arguments import OpArgs
from workbench.nn.dispatch.cache import UNCACHED, DispatchCache
from workbench.nn.ops.backward import BackwardRule
from workbench.nn.slicing.request import Slicing

_WHOLE = Slicing()


class LayerConfig(NamedTuple):
    """A pickled model holds these fields in this order."""

    backend: str = "masked"
    rule: str = rules.HELD
    backward: BackwardRule | None = None
    slicing: Slicing | None = None
    cache: DispatchCache = UNCACHED
    sparse_input: bool = False  # it is the input that holds the zeros, and not the weight

    def args(self, *geometry: Any) -> OpArgs:
        """`geometry` is a convolution's part of them."""
        slicing = _WHOLE if self.slicing is None else self.slicing
        return OpArgs(self.backend, self.rule, *slicing, *geometry)

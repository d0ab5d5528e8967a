"""One call of a layer, in plain values, since they pass through torch's operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from workbench.native.conv_shape import ConvShape
from workbench.nn.slicing.request import DISABLED

_AXES = -5  # where the fields start that have a value for each axis


class OpArgs(NamedTuple):
    backend: str
    rule: str
    mode: str = DISABLED
    factor: int = 1
    keep_precision: bool = False
    budget: int | None = None
    share: str | None = None
    # The rest is a convolution's.
    transposed: bool = False
    groups: int = 1
    padding_mode: str = "zeros"
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    output_padding: tuple[int, ...] = ()

    @property
    def slices(self) -> bool:
        return self.mode != DISABLED or self.budget is not None or self.share is not None

    @property
    def pads_plainly(self) -> bool:
        """Whether the padding is zeros, as many on each side, which every back end adds itself."""
        return self.before == self.after and (self.padding_mode == "zeros" or not any(self.before))

    def flat(self) -> tuple[Any, ...]:
        """For an operator, which would take an empty list for a list of tensors."""
        return *self[:_AXES], *(values or None for values in self[_AXES:])

    @staticmethod
    def from_flat(values: Sequence[Any]) -> "OpArgs":
        axes: list[Any] = [tuple(own or ()) for own in values[_AXES:]]
        return OpArgs(*values[:_AXES], *axes)

    def problem(self, x: Sequence[int], weight: Sequence[int]) -> ConvShape:
        """From the two shapes. A transposed layer's input is the problem's output."""
        given, made = tuple(x[2:]), []
        for axis, size in enumerate(given):
            spare = (
                self.before[axis] + self.after[axis] - (weight[2 + axis] - 1) * self.dilation[axis]
            )
            if self.transposed:
                made.append((size - 1) * self.stride[axis] + 1 - spare + self.output_padding[axis])
            else:
                made.append((size + spare - 1) // self.stride[axis] + 1)
        sizes = (tuple(made), given) if self.transposed else (given, tuple(made))
        channels = self.groups, weight[1], weight[0] // self.groups
        geometry = tuple(weight[2:]), self.stride, self.dilation, self.before
        return ConvShape(x[0], *channels, *sizes, *geometry)


SCHEMA = (
    "str backend, str rule, str mode, int factor, bool keep_precision, int? budget, str? share, "
    "bool transposed, int groups, str padding_mode, int[]? stride, int[]? dilation, "
    "int[]? before, int[]? after, int[]? output_padding"
)

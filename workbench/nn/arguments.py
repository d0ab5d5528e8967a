"""One call of a layer, in plain values, since they pass through torch's operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.native.conv_shape import ConvShape

# What a slice cuts, of lhs @ rhs: the rows of lhs, the shared dimension, or the columns of rhs.
ROWS, REDUCTION, COLUMNS, DISABLED = "input_channels", "reducing_dim", "output_channels", "disabled"
_AXES = -5  # where the fields of an OpArgs start that have a value for each axis


class Backward(NamedTuple):
    """What the call's backward pass is to give, and how it differs from the exact one."""

    kept: Tensor | None  # nobody reads the weight gradient outside this mask
    mask: Tensor | None  # the input gradient sees only these weights
    seed: Tensor | None  # the weight gradient is MVUE's estimate, drawn from this
    of_input: bool
    of_weight: bool

    @property
    def training(self) -> bool:
        return self.of_input or self.of_weight

    def flags(self) -> tuple[bool, ...]:
        """All of it that bears on the choice of a back end."""
        return self.of_input, self.of_weight, self.kept is not None, self.seed is not None

    def seen_by_input(self, weight: Tensor) -> Tensor:
        return weight if self.mask is None else torch.where(self.mask, weight, 0)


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

    def for_torch(self) -> tuple[Any, ...]:
        """The last arguments of `torch.convolution`, where the padding is plain."""
        axes = self.stride, self.before, self.dilation
        return *axes, self.transposed, self.output_padding, self.groups

    def ends(self, shape: ConvShape) -> tuple[tuple[int, ...], ...]:
        """The sizes of the layer's input and output."""
        return (shape.input_shape, shape.output_shape)[:: -1 if self.transposed else 1]

    def conv_shape(self, x: Sequence[int], weight: Sequence[int]) -> ConvShape:
        """From the two shapes. A transposed layer's input is the result's output."""
        given, made = tuple(x[2:]), []
        for axis, size in enumerate(given):
            reach = (weight[2 + axis] - 1) * self.dilation[axis]
            spare = self.before[axis] + self.after[axis] - reach
            if self.transposed:
                made.append((size - 1) * self.stride[axis] + 1 - spare + self.output_padding[axis])
            else:
                made.append((size + spare - 1) // self.stride[axis] + 1)
        sizes = (tuple(made), given) if self.transposed else (given, tuple(made))
        channels = self.groups, weight[1], weight[0] // self.groups
        geometry = tuple(weight[2:]), self.stride, self.dilation, self.before
        return ConvShape(x[0], *channels, *sizes, *geometry)


# A Backward and then an OpArgs, as an operator takes them. An exported program holds this order.
SCHEMA = (
    "Tensor? kept, Tensor? mask, Tensor? seed, bool of_input, bool of_weight, "
    "str backend, str rule, str mode, int factor, bool keep_precision, int? budget, str? share, "
    "bool transposed, int groups, str padding_mode, int[]? stride, int[]? dilation, "
    "int[]? before, int[]? after, int[]? output_padding"
)


def from_flat(values: Sequence[Any]) -> tuple[Backward, OpArgs]:
    first = len(Backward._fields)
    axes: list[Any] = [tuple(own or ()) for own in values[_AXES:]]
    return Backward(*values[:first]), OpArgs(*values[first:_AXES], *axes)

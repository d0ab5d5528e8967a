"""The sizes of a convolution, as `wb_convolution` in kernels/cpu/api.h holds them."""

import math
from typing import NamedTuple


class ConvShape(NamedTuple):
    """`inputs` and `outputs` are the channels of one group. A linear layer has no axes."""

    batch: int
    groups: int
    inputs: int
    outputs: int
    input_size: tuple[int, ...] = ()
    output_size: tuple[int, ...] = ()
    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.batch, self.groups * self.inputs, *self.input_size

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.batch, self.groups * self.outputs, *self.output_size

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.groups * self.outputs, self.inputs, *self.kernel

    @property
    def tokens(self) -> int:
        return self.batch * math.prod(self.output_size)

    @property
    def numbers(self) -> int:
        """In the input, the output and the weight together."""
        return sum(map(math.prod, (self.input_shape, self.output_shape, self.weight_shape)))

    @property
    def spans(self) -> tuple[int, ...]:
        """Of the input that one output reads."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def padded_size(self) -> tuple[int, ...]:
        return tuple(size + 2 * n for size, n in zip(self.input_size, self.padding, strict=True))

    def fields(self) -> list[int]:
        """Those of the C struct, which always has three axes."""
        absent = [1, 1, 1, 1, 1, 0] * (3 - len(self.kernel))
        axes = zip(*self[4:], strict=True)
        return [self.batch, self.groups, self.inputs, self.outputs, *absent, *sum(axes, ())]

"""A back end's three products, slice by slice, each into its last argument. Each sums along its
innermost loop, so that only one slice of partial sums exists at a time."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.backends.layer_kernels import LayerKernels, Layout
from workbench.native.conv_shape import ConvShape
from workbench.nn.arguments import OpArgs
from workbench.nn.slicing.plan import (
    CHANNEL_UNIT,
    WHOLE,
    SlicePlan,
    has_window,
    largest_slice,
    window_shape,
)
from workbench.nn.slicing.request import cuts

_COPIES = 3  # of each operand's slice: as it is read, widened, and summed


def scratch_bytes(
    kernels: LayerKernels, shape: ConvShape, args: OpArgs, layout: Layout, plan: SlicePlan
) -> int:
    if plan == WHOLE and args.pads_plainly:
        # A convolution's result may be copied into the memory format that torch would give it.
        copied = 0 if layout.contiguous else layout.dtype.itemsize * shape.numbers
        return kernels.scratch(shape, layout) + copied
    part = largest_slice(shape, args, plan)
    own = _COPIES * layout.width * part.numbers
    return own + kernels.scratch(part, layout._replace(contiguous=False))


class _Tokens(NamedTuple):
    samples: slice
    lines: tuple[slice, ...]  # of the output: one, or none if it has no axes
    shape: ConvShape
    windows: dict[int, range]  # by dimension of the grouped input; they may reach into the padding


class Sliced:
    """Tensors are seen by group: (batch, groups, channels, *axes) and (groups, outputs, ...)."""

    def __init__(
        self, kernels: LayerKernels, shape: ConvShape, args: OpArgs, plan: SlicePlan
    ) -> None:
        self._kernels, self._shape, self._args, self._plan = kernels, shape, args, plan
        self._inputs = cuts(shape.inputs, plan.inputs, CHANNEL_UNIT)
        self._outputs = cuts(shape.outputs, plan.outputs, CHANNEL_UNIT)
        # Slices that a budget chose must not cost precision that the user never gave up.
        self._precise = args.keep_precision or args.budget is not None

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> Tensor:
        for tokens, outputs in itertools.product(self._tokens(), self._outputs):
            own = None if bias is None else bias.unflatten(0, (self._shape.groups, -1))[:, outputs]
            total = self._sum(
                self._kernels.forward(
                    _resized(tokens.shape, inputs, outputs),
                    self._read(x, tokens, inputs),
                    self._taken(self._of_weight(weight, inputs, outputs), 0),
                    None if own is None or inputs.start else self._taken(own, 0),
                )
                for inputs in self._inputs
            )
            _put(total, self._of_output(y, tokens, outputs))
        return y

    def back(self, dy: Tensor, weight: Tensor, bias: Tensor | None, dx: Tensor) -> Tensor:
        dx.zero_() if bias is None else dx.movedim(1, -1).copy_(bias)
        for tokens, inputs in itertools.product(self._tokens(), self._inputs):
            total = self._sum(
                self._kernels.back(
                    _resized(tokens.shape, inputs, outputs),
                    self._taken(self._of_output(dy, tokens, outputs), 1),
                    self._taken(self._of_weight(weight, inputs, outputs), 0),
                    None,
                )
                for outputs in self._outputs
            )
            self._add(self._grouped(total), self._grouped(dx)[tokens.samples, :, inputs], tokens)
        return dx

    def weight_gradient(self, dy: Tensor, x: Tensor, mask: Tensor | None, out: Tensor) -> Tensor:
        for inputs, outputs in itertools.product(self._inputs, self._outputs):
            own = None if mask is None else self._of_weight(mask, inputs, outputs).flatten(0, 1)
            total = self._sum(
                self._kernels.weight_gradient(
                    _resized(tokens.shape, inputs, outputs),
                    self._taken(self._of_output(dy, tokens, outputs), 1),
                    self._read(x, tokens, inputs),
                    own,
                )
                for tokens in self._tokens()
            )
            _put(total, self._of_weight(out, inputs, outputs))
        return out

    def _tokens(self) -> Iterator[_Tokens]:
        shape, args = self._shape, self._args
        along = [cuts(size, self._plan.lines) for size in shape.output_size[:1]]
        for samples, *lines in itertools.product(cuts(shape.batch, self._plan.samples), *along):
            size = (*(own.stop - own.start for own in lines), *shape.output_size[1:])
            part = window_shape(shape, args, size)._replace(batch=samples.stop - samples.start)
            windows = {}
            for axis, count in enumerate(size):
                if has_window(shape, args, axis, count):
                    start = 0 if axis else lines[0].start
                    first = start * shape.stride[axis] - shape.padding[axis]
                    windows[3 + axis] = range(first, first + part.input_size[axis])
            yield _Tokens(samples, tuple(lines), part, windows)

    def _grouped(self, images: Tensor) -> Tensor:
        return images.unflatten(1, (self._shape.groups, -1))

    def _of_output(self, y: Tensor, tokens: _Tokens, outputs: slice) -> Tensor:
        return self._grouped(y)[tokens.samples, :, outputs, *tokens.lines]

    def _of_weight(self, weight: Tensor, inputs: slice, outputs: slice) -> Tensor:
        return weight.unflatten(0, (self._shape.groups, -1))[:, outputs, inputs]

    def _taken(self, grouped: Tensor, groups_at: int) -> Tensor:
        """As the kernels take it."""
        plain = grouped.flatten(groups_at, groups_at + 1)
        return _widened(plain) if self._precise and self._kernels.takes_fp32 else plain

    def _sum(self, pieces: Iterable[Tensor]) -> Tensor:
        total: Any = None
        for piece in pieces:
            if total is None:
                total = _widened(piece) if self._precise else piece
            else:
                total += piece
            del piece  # before the next is made
        return total

    def _read(self, x: Tensor, tokens: _Tokens, inputs: slice) -> Tensor:
        x = self._grouped(x)[tokens.samples, :, inputs]
        for dim, window in tokens.windows.items():
            if self._args.padding_mode != "zeros":
                x = x.index_select(dim, _places(window, x, dim, self._args.padding_mode))
                continue
            first, skipped, length = _overlap(window, x.shape[dim])
            x = x.narrow(dim, first, length)
            if length < len(window):
                later = [0, 0] * (x.ndim - dim - 1)
                x = torch.nn.functional.pad(x, [*later, skipped, len(window) - skipped - length])
        return self._taken(x, 1)

    def _add(self, piece: Tensor, dx: Tensor, tokens: _Tokens) -> None:
        """The adjoint of `_read`."""
        for dim, window in reversed(tokens.windows.items()):
            if self._args.padding_mode == "zeros":
                first, skipped, length = _overlap(window, dx.shape[dim])
                piece, dx = piece.narrow(dim, skipped, length), dx.narrow(dim, first, length)
                continue
            places = _places(window, dx, dim, self._args.padding_mode)
            if dim == min(tokens.windows):
                dx.index_add_(dim, places, piece.to(dx.dtype))
                return
            sizes = (*piece.shape[:dim], dx.shape[dim], *piece.shape[dim + 1 :])
            piece = piece.new_zeros(sizes).index_add_(dim, places, piece)
        dx += piece


def _resized(shape: ConvShape, inputs: slice, outputs: slice) -> ConvShape:
    return shape._replace(inputs=inputs.stop - inputs.start, outputs=outputs.stop - outputs.start)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() == 2 else tensor


def _put(values: Tensor, grouped: Tensor) -> None:
    grouped.copy_(values.view(grouped.shape))


def _overlap(window: range, size: int) -> tuple[int, int, int]:
    """Where the window's part inside the image starts, in the image and in the window, and its
    length."""
    first, end = (min(max(edge, 0), size) for edge in (window.start, window.stop))
    return first, min(max(first - window.start, 0), len(window)), end - first


def _places(window: range, images: Tensor, dim: int, mode: str) -> Tensor:
    """The pixel that each place of a padded window repeats."""
    places = torch.arange(window.start, window.stop, device=images.device)
    last = images.shape[dim] - 1
    if mode == "reflect":
        return last - (last - places.abs()).abs()
    return places.clamp(0, last) if mode == "replicate" else places % (last + 1)

"""Decides how many slices a layer's products take, and along which axes."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from workbench._errors import InputError
from workbench.native.conv_shape import ConvShape
from workbench.nn.arguments import COLUMNS, REDUCTION, ROWS, OpArgs
from workbench.nn.slicing.request import cuts, in_units

CHANNEL_UNIT = 4  # so that a slice of a 2:4 weight is 2:4


class SlicePlan(NamedTuple):
    """How many parts each axis of a product is cut into. Lines are those of an image's first
    axis, and are cut only once each sample is a slice of its own."""

    samples: int = 1
    lines: int = 1
    inputs: int = 1
    outputs: int = 1

    @property
    def tokens(self) -> int:
        return self.samples * self.lines


WHOLE = SlicePlan()


def make_plan(shape: ConvShape, args: OpArgs, scratch: Callable[[SlicePlan], int]) -> SlicePlan:
    """What `args` ask for, cut further until it fits the budget."""
    reduction, columns = ("outputs", "inputs") if args.transposed else ("inputs", "outputs")
    axis = {ROWS: "tokens", REDUCTION: reduction, COLUMNS: columns}.get(args.mode)
    asked = plan = _with(WHOLE, shape, axis, args.factor) if axis else WHOLE
    while args.budget is not None and scratch(plan) > args.budget:
        counts = {"tokens": plan.tokens, "outputs": plan.outputs, "inputs": plan.inputs}
        finer = [_with(plan, shape, name, 2 * count) for name, count in counts.items()]
        if not (finer := [other for other in finer if other != plan]):
            least = min(scratch(plan), scratch(asked))
            raise InputError(
                f"memory_budget is {args.budget} bytes, too little for one slice of the layer with "
                f"a {_name(shape.weight_shape)} weight, on a {_name(args.ends(shape)[0])} input. "
                f"The least that would do is {least} bytes ({in_units(least)})."
            )
        plan = min(finer, key=scratch)
    return plan


def _with(plan: SlicePlan, shape: ConvShape, axis: str, parts: int) -> SlicePlan:
    if axis != "tokens":
        return plan._replace(**{axis: min(parts, -(-getattr(shape, axis) // CHANNEL_UNIT))})
    lines = min(-(-parts // shape.batch), shape.output_size[0]) if shape.kernel else 1
    return plan._replace(samples=min(parts, shape.batch), lines=lines)


@functools.lru_cache(maxsize=1024)
def largest_slice(shape: ConvShape, args: OpArgs, plan: SlicePlan) -> ConvShape:
    lines = [-(-size // plan.lines) for size in shape.output_size[:1]]
    part = window_shape(shape, args, (*lines, *shape.output_size[1:]))
    inputs, outputs = (
        cuts(size, parts, CHANNEL_UNIT)[0].stop
        for size, parts in ((shape.inputs, plan.inputs), (shape.outputs, plan.outputs))
    )
    return part._replace(batch=-(-shape.batch // plan.samples), inputs=inputs, outputs=outputs)


def window_shape(shape: ConvShape, args: OpArgs, output_size: tuple[int, ...]) -> ConvShape:
    """For a part of the output. Where an axis is cut, or is not padded plainly, the input is just
    the window that the part reads, padding included."""
    sizes, paddings = list(shape.input_size), list(shape.padding)
    for axis, count in enumerate(output_size):
        if has_window(shape, args, axis, count):
            sizes[axis], paddings[axis] = (count - 1) * shape.stride[axis] + shape.spans[axis], 0
    return shape._replace(input_size=tuple(sizes), output_size=output_size, padding=tuple(paddings))


def has_window(shape: ConvShape, args: OpArgs, axis: int, count: int) -> bool:
    return count < shape.output_size[axis] or not args.pads_plainly


def describe(shape: ConvShape, args: OpArgs, plan: SlicePlan, scratch: int, swapped: bool) -> str:
    """swapped: the layer's input is the product's weight, as where the activation is sparse."""
    reduction, columns = (plan.outputs, plan.inputs) if args.transposed else plan[2:]
    rows, columns = (columns, plan.tokens) if swapped else (plan.tokens, columns)
    counts = {ROWS: rows, REDUCTION: reduction, COLUMNS: columns}
    cut = " x ".join(f"{count} {mode}" for mode, count in counts.items() if count > 1)
    text = f"{math.prod(plan)} slices ({cut})" if cut else "1 slice"
    given = _name(shape.weight_shape if swapped else args.ends(shape)[0])
    text += f" for a {given} input, scratch up to {in_units(scratch)}"
    return text if args.budget is None else f"{text} of {in_units(args.budget)}"


def _name(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))

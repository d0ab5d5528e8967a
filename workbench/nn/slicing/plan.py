"""Decides how many slices a layer's products take, and along which axes."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from workbench._errors import InputError
from workbench.native.conv_shape import ConvShape
from workbench.nn.ops.arguments import OpArgs
from workbench.nn.slicing.request import COLUMNS, REDUCTION, ROWS, cuts, in_units

CHANNEL_UNIT = 4  # so that a slice of a 2:4 weight is 2:4


class SlicePlan(NamedTuple):
    """How many parts each axis of the problem is cut into. Lines are those of an image's first
    axis, and are cut only once each sample is a slice of its own."""

    samples: int = 1
    lines: int = 1
    inputs: int = 1
    outputs: int = 1


WHOLE = SlicePlan()


def make_plan(p: ConvShape, spec: OpArgs, scratch: Callable[[SlicePlan], int]) -> SlicePlan:
    """What `spec` asks for, cut further until it fits the budget."""
    reduction, columns = ("outputs", "inputs") if spec.transposed else ("inputs", "outputs")
    axis = {ROWS: "tokens", REDUCTION: reduction, COLUMNS: columns}.get(spec.mode)
    asked = plan = _with(WHOLE, p, axis, spec.factor) if axis else WHOLE
    while spec.budget is not None and scratch(plan) > spec.budget:
        counts = {
            "tokens": plan.samples * plan.lines,
            "outputs": plan.outputs,
            "inputs": plan.inputs,
        }
        finer = [_with(plan, p, name, 2 * count) for name, count in counts.items()]
        if not (finer := [other for other in finer if other != plan]):
            least = min(scratch(plan), scratch(asked))
            raise InputError(
                f"memory_budget is {spec.budget} bytes, too little for one slice of the layer with "
                f"a {_name(p.weight_shape)} weight, on a {_input_name(p, spec)} input. The least "
                f"that would do is {least} bytes ({in_units(least)})."
            )
        plan = min(finer, key=scratch)
    return plan


def _with(plan: SlicePlan, p: ConvShape, axis: str, parts: int) -> SlicePlan:
    if axis != "tokens":
        return plan._replace(**{axis: min(parts, -(-getattr(p, axis) // CHANNEL_UNIT))})
    lines = min(-(-parts // p.batch), p.output_size[0]) if p.kernel else 1
    return plan._replace(samples=min(parts, p.batch), lines=lines)


@functools.lru_cache(maxsize=1024)
def largest_slice(p: ConvShape, spec: OpArgs, plan: SlicePlan) -> ConvShape:
    lines = [-(-size // plan.lines) for size in p.output_size[:1]]
    part = window_problem(p, spec, (*lines, *p.output_size[1:]))
    inputs, outputs = (
        cuts(size, parts, CHANNEL_UNIT)[0].stop
        for size, parts in ((p.inputs, plan.inputs), (p.outputs, plan.outputs))
    )
    return part._replace(batch=-(-p.batch // plan.samples), inputs=inputs, outputs=outputs)


def window_problem(p: ConvShape, spec: OpArgs, output_size: tuple[int, ...]) -> ConvShape:
    """For a part of the output. Where an axis is cut, or is not padded plainly, the input is just
    the window that the part reads, padding included."""
    sizes, paddings = list(p.input_size), list(p.padding)
    for axis, count in enumerate(output_size):
        if has_window(p, spec, axis, count):
            sizes[axis], paddings[axis] = (count - 1) * p.stride[axis] + p.spans[axis], 0
    return p._replace(input_size=tuple(sizes), output_size=output_size, padding=tuple(paddings))


def has_window(p: ConvShape, spec: OpArgs, axis: int, count: int) -> bool:
    return count < p.output_size[axis] or not spec.pads_plainly


def describe(p: ConvShape, spec: OpArgs, plan: SlicePlan, scratch: int, swapped: bool) -> str:
    """swapped: the layer's input is the problem's weight, as where the activation is sparse."""
    reduction, columns = (plan.outputs, plan.inputs) if spec.transposed else plan[2:]
    rows = plan.samples * plan.lines
    rows, columns = (columns, rows) if swapped else (rows, columns)
    counts = {ROWS: rows, REDUCTION: reduction, COLUMNS: columns}
    cut = " x ".join(f"{count} {mode}" for mode, count in counts.items() if count > 1)
    text = f"{math.prod(plan)} slices ({cut})" if cut else "1 slice"
    shape = _name(p.weight_shape) if swapped else _input_name(p, spec)
    text += f" for a {shape} input, scratch up to {in_units(scratch)}"
    return text if spec.budget is None else f"{text} of {in_units(spec.budget)}"


def _input_name(p: ConvShape, spec: OpArgs) -> str:
    return _name(p.output_shape if spec.transposed else p.input_shape)


def _name(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))

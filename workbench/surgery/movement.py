"""Rules for the operators that have no weights: they move, combine or reduce what they are given.

A rule gives labels to the step's outputs, and joins or pins those of its inputs.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from workbench.surgery.flow import Axis, Balance, Flow, sliced
from workbench.surgery.sizes import Shape
from workbench.surgery.trace import Step, Value

Rule = Callable[[Flow, Step], None]


def unknown(flow: Flow, step: Step) -> None:
    flow.pin_all(step.inputs, f"there is no rule for {step}")


def broadcast(
    flow: Flow, step: Step, values: Sequence[Value], shape: Shape, skip: int = 0
) -> list[Axis]:
    """Joins what lines up with each dimension of `shape`, less the last `skip` of them all."""
    operands = [(value.shape, flow.axes(value)) for value in values]
    return [
        flow.join(step, *(axes[d] for own, axes in operands if len(own) >= -d and own[d] > 1))
        for d in range(-len(shape), -skip)
    ]


def pointwise(flow: Flow, step: Step) -> None:
    axes = broadcast(flow, step, step.inputs, step.outputs[0].shape)
    for output in step.outputs:
        if len(output.shape) == len(axes):  # log_sigmoid also gives a buffer
            flow.give(output, axes)
    by_itself = step.name == "mul" and len(step.inputs) == 2 and step.inputs[0] is step.inputs[1]
    if by_itself or step.name == "square" or step.arguments.get("exponent") == 2:
        flow.squares.add(step.outputs[0])


def factory(flow: Flow, step: Step) -> None:
    """Any size may change. Whether the model's code follows is found out by running it."""
    flow.give(step.outputs[0], [flow.fresh(size) for size in step.outputs[0].shape])
    flow.uniform.add(step.outputs[0])


def expand(flow: Flow, step: Step) -> None:
    x, y = step.inputs[0], step.outputs[0]
    added = len(y.shape) - len(x.shape)
    each = zip([None] * added + flow.axes(x), (1,) * added + x.shape, y.shape, strict=True)
    flow.give(y, [axis if old == new else flow.fresh(new) for axis, old, new in each])


def repeat(flow: Flow, step: Step) -> None:
    x, y = step.inputs[0], step.outputs[0]
    axes = [None] * (len(y.shape) - len(x.shape)) + flow.axes(x)
    pairs = zip(axes, step.arguments["repeats"], strict=True)
    flow.give(y, [axis if axis is None or n == 1 else np.tile(axis, n) for axis, n in pairs])


def permute(flow: Flow, step: Step) -> None:
    axes = flow.axes(step.inputs[0])
    if "dims" in step.arguments:
        axes = [axes[dim] for dim in step.arguments["dims"]]
    elif len(axes) > 1:
        a, b = step.arguments.get("dim0", 0), step.arguments.get("dim1", 1)
        axes[a], axes[b] = axes[b], axes[a]
    flow.give(step.outputs[0], axes)
    _note_views(flow, step)


def _note_views(flow: Flow, step: Step) -> None:
    if (source := flow.source(step.inputs[0])) is not None:
        flow.views.update(dict.fromkeys(step.outputs, source))


def reshape(flow: Flow, step: Step) -> None:
    x, y = step.inputs[0], step.outputs[0]
    if math.prod(x.shape) != math.prod(y.shape) or 0 in x.shape or "dtype" in step.arguments:
        return unknown(flow, step)
    before, after = flow.axes(x), list[Axis]([None] * len(y.shape))
    for old, new in _segments(x.shape, y.shape):
        if len(old) == len(new) == 1:
            after[new[0]] = before[old[0]]
        elif (merged := _merged(flow, step, {d: before[d] for d in old})) is not None:
            for dim, axis in _split(flow, step, merged, new).items():
                after[dim] = axis
    flow.give(y, after)


def _segments(before: Shape, after: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions, on each side, that hold the same entries."""
    olds, news = ((d for d, size in enumerate(shape) if size > 1) for shape in (before, after))
    for first in olds:
        old, new = [first], [next(news)]
        while gap := math.prod(before[d] for d in old) - math.prod(after[d] for d in new):
            if gap < 0:
                old.append(next(olds))
            else:
                new.append(next(news))
        yield old, new


def _merged(flow: Flow, step: Step, axes: dict[int, Axis]) -> Axis:
    """One dimension's labels, repeated along the others."""
    labelled = {dim: axis for dim, axis in axes.items() if axis is not None}
    if not labelled:
        return None
    chosen = max(labelled, key=lambda dim: flow.is_produced(labelled[dim]))
    for dim in labelled.keys() - {chosen}:
        flow.pin(labelled[dim], f"{step} merges them with other channels")
    upright = labelled[chosen].reshape([-1 if dim == chosen else 1 for dim in axes])
    return np.broadcast_to(upright, [step.inputs[0].shape[dim] for dim in axes]).ravel()


def _split(flow: Flow, step: Step, merged: np.ndarray, dims: list[int]) -> dict[int, Axis]:
    """The outermost factor that is free to change carries the channels, as heads do, and the
    indices along the other factors are joined."""
    if len(dims) == 1:
        return {dims[0]: merged}
    block = merged.reshape([step.outputs[0].shape[dim] for dim in dims])
    reason = f"{step} splits them"
    for place, dim in enumerate(dims):
        rows = np.moveaxis(block, place, 0).reshape(block.shape[place], -1)
        reason = flow.fixed.get((step, dim), reason)
        if (step, dim) not in flow.fixed and (rows != rows[0]).any():
            axis = rows[:, 0].copy()
            flow.join(step, rows, np.broadcast_to(axis[:, None], rows.shape))
            flow.factors[id(axis)] = step, dim
            return {dim: axis}
    flow.pin(merged, reason)
    return {}


def select(flow: Flow, step: Step) -> None:
    x, dim = step.inputs[0], step.arguments["dim"]
    if x in flow.stacked and dim == 0:
        layers = flow.stacked[x]
        taken = [layers[step.arguments["index"]]] if "index" in step.arguments else layers
        for output, units in zip(step.outputs, taken, strict=True):
            flow.give(output, [*flow.known[x][1:-1], units])
        return
    axes = flow.axes(x)
    flow.pin(axes.pop(dim), f"{step} picks them by position")
    for output in step.outputs:
        flow.give(output, axes)


def narrow(flow: Flow, step: Step) -> None:
    x, y, dim = step.inputs[0], step.outputs[0], step.arguments["dim"]
    axes = flow.axes(x)
    if x.shape != y.shape and (whole := axes[dim]) is not None and _is_split(flow, step):
        axes[dim] = whole[sliced(step)]
    elif x.shape != y.shape:
        flow.pin(axes[dim], f"{step} picks them by position")
        axes[dim] = None
    flow.give(y, axes)


def _is_split(flow: Flow, step: Step) -> bool:
    """Whether it is one of several slices that cut a Linear's outputs into consecutive parts, as
    those of a fused QKV do. If each part then has its right size, it has its right place too."""
    x, last = step.inputs[0], len(step.inputs[0].shape) - 1
    made = any(own.step.name == "linear" and x in own.step.outputs for own in flow.producers)
    if not made or step.arguments["dim"] % len(x.shape) != last or step not in flow.needed:
        return False
    parts = sorted(flow.slices[x, last], key=lambda part: part.start)
    covered = [index for part in parts for index in part]
    return covered == [*range(x.shape[last])] and min(map(len, parts)) > 1


def index(flow: Flow, step: Step) -> None:
    """The dimensions after the last index pass through."""
    x, *indices = step.inputs
    axes, rank = flow.axes(x), len(step.outputs[0].shape)
    given = [own for own in step.arguments["indices"] if own is not None]
    if any(len(own.shape) > 1 for own in given):  # a mask would cover several dimensions
        return unknown(flow, step)
    count = len(step.arguments["indices"])
    for axis in axes[:count]:
        flow.pin(axis, f"{step} picks them by position")
    flow.pin_all(indices, f"{step} picks by them")
    flow.give(step.outputs[0], [None] * (rank - len(axes[count:])) + axes[count:])


def split(flow: Flow, step: Step) -> None:
    axes, dim = flow.axes(step.inputs[0]), step.arguments["dim"]
    sizes, whole = [output.shape[dim] for output in step.outputs], axes[dim]
    parts = [] if whole is None else np.split(whole, np.cumsum(sizes)[:-1])
    if len(parts) > 1 and len(set(sizes)) == 1:
        flow.balances.append(Balance(parts, f"{step} makes equal parts"))
    if 1 in sizes:
        flow.pin(whole, f"{step} picks them by position")
    for place, output in enumerate(step.outputs):
        axes[dim] = parts[place] if parts else None
        flow.give(output, axes)
    _note_views(flow, step)


def gate(flow: Flow, step: Step) -> None:
    """GLU, which multiplies one half by the other."""
    axes, dim = flow.axes(step.inputs[0]), step.arguments["dim"]
    if (whole := axes[dim]) is not None:
        axes[dim] = flow.join(step, *np.split(whole, 2))
    flow.give(step.outputs[0], axes)


def concatenate(flow: Flow, step: Step) -> None:
    y = step.outputs[0]
    values = [value for value in step.inputs if value.shape != (0,)]  # which `cat` passes over
    dim = step.arguments["dim"] % len(y.shape)
    each = [flow.axes(value) for value in values]
    if step.name == "stack":
        each = [[*axes[:dim], None, *axes[dim:]] for axes in each]
    joined: list[Axis] = [None] * len(y.shape)
    for d, axes in enumerate(zip(*each, strict=True)):
        if d != dim:
            joined[d] = flow.join(step, *axes)
        elif any(axis is not None for axis in axes):
            reason = f"{step} takes them from an input, or from another size that is fixed"
            pairs = zip(axes, values, strict=True)
            joined[d] = np.concatenate([flow.solid(a, v.shape[d], reason) for a, v in pairs])
    flow.give(y, joined)


def along(flow: Flow, step: Step) -> None:
    """Reductions, and whatever else works along the dimensions that it names, or along all."""
    rank, named = len(step.inputs[0].shape), step.arguments.get("dim", step.arguments.get("dims"))
    if rank:
        dims = [named] if isinstance(named, int) else named or range(rank)
        _except_along(flow, step, {dim % rank for dim in dims})


def spatial(flow: Flow, step: Step) -> None:
    """Pooling and resizing, whose names say how many dimensions they cover."""
    rank, count = len(step.inputs[0].shape), int(re.findall(r"(\d)d", step.name)[0])
    _except_along(flow, step, set(range(rank - count, rank)))


def pad(flow: Flow, step: Step) -> None:
    last = len(step.inputs[0].shape) - 1
    _except_along(flow, step, {last - i // 2 for i, n in enumerate(step.arguments["pad"]) if n})


def repack(flow: Flow, step: Step) -> None:
    """To or from a PackedSequence."""
    *leading, features = flow.axes(step.inputs[0])
    for axis in leading:
        flow.pin(axis, f"{step} works across them")
    flow.give(step.outputs[0], [*[None] * (len(step.outputs[0].shape) - 1), features])


def _is_mean_square(flow: Flow, step: Step, dims: set[int]) -> bool:
    """That of an RMSNorm that is written out by hand, as transformers' are."""
    x, gain = step.inputs[0], getattr(step.module, "weight", None)
    over_last = step.name == "mean" and dims == {len(x.shape) - 1} and step.arguments.get("keepdim")
    return bool(over_last) and x in flow.squares and getattr(gain, "shape", ()) == x.shape[-1:]


def _except_along(flow: Flow, step: Step, dims: set[int]) -> None:
    axes = flow.axes(step.inputs[0])
    # MultiheadAttention averages its weights over the heads, whether or not anyone wants them.
    idle = step.name == "mean" and step not in flow.needed
    if is_norm := _is_mean_square(flow, step, dims):
        flow.norms.append((step, [axes[-1]]))
    for dim in () if idle or is_norm else dims:
        flow.pin(axes[dim], f"{step} works across them")
    flow.pin_all(step.inputs[1:], f"{step} picks by them")
    for output in step.outputs:
        if len(output.shape) == len(axes):
            each = zip(axes, step.inputs[0].shape, output.shape, strict=True)
            flow.give(output, [axis if old == new else None for axis, old, new in each])
        else:
            flow.give(output, [axis for dim, axis in enumerate(axes) if dim not in dims])

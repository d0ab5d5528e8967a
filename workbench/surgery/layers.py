"""Rules for the operators that make channels, sum over them or normalise them."""

import numpy as np
from torch import Tensor

from workbench.surgery.flow import Axis, Balance, Consumer, Flow, Labels, Producer
from workbench.surgery.movement import broadcast, unknown
from workbench.surgery.trace import Step, Value


def linear(flow: Flow, step: Step) -> None:
    _dense(flow, step, "input", step.arguments["weight"], step.arguments["bias"], False)


def addmm(flow: Flow, step: Step) -> None:
    given = step.arguments
    if (given["alpha"], given["beta"], len(given["self"].shape)) != (1, 1, 1):
        return unknown(flow, step)
    _dense(flow, step, "mat1", given["mat2"], given["self"], True)


def matmul(flow: Flow, step: Step) -> None:
    *added, a, b = step.inputs
    if len(b.shape) == 2 and flow.source(b) and not added:
        return _dense(flow, step, "self", b, None, True)
    if min(len(a.shape), len(b.shape)) < 2:
        return unknown(flow, step)
    y, (*_, rows, left), (*_, right, columns) = step.outputs[0], flow.axes(a), flow.axes(b)
    for axis in (left, right, *((rows, columns) if added else ())):
        flow.pin(axis, f"{step} sums over them, with no bias to make up for a loss")
    for value in added:
        for axis in flow.axes(value)[-2:]:
            flow.pin(axis, f"{step} adds them to a product")
    flow.give(y, [*broadcast(flow, step, step.inputs, y.shape, skip=2), rows, columns])


def attention(flow: Flow, step: Step) -> None:
    """Heads pass through. With grouped queries, a key's head goes with all of its queries'."""
    (query, key, value, *masks), y = step.inputs, step.outputs[0]
    for operand in (query, key, *masks):
        for axis in flow.axes(operand)[-2:]:
            flow.pin(axis, f"{step} sums over them, and scales by their number")
    *_, length, features = flow.axes(value)
    flow.pin(length, f"{step} sums over them")
    if step.arguments["enable_gqa"] and 1 < key.shape[-3] < query.shape[-3]:
        shared = flow.join(step, flow.axes(key)[-3], flow.axes(value)[-3])
        repeated = None if shared is None else shared.repeat(query.shape[-3] // len(shared))
        heads = flow.join(step, repeated, broadcast(flow, step, [query, *masks], y.shape, 2)[-1])
        leading = [*broadcast(flow, step, step.inputs, y.shape, skip=3), heads]
    else:
        leading = broadcast(flow, step, step.inputs, y.shape, skip=2)
    flow.give(y, [*leading, None, features])


def _dense(
    flow: Flow, step: Step, name: str, weight: Value, bias: Value | None, transposed: bool
) -> None:
    if len(weight.shape) != 2 or (bias and bias.shape != step.outputs[0].shape[-1:]):
        return unknown(flow, step)
    *leading, features = flow.axes(step.arguments[name])
    source, outputs = flow.source(weight), None
    if source is None or (bias and not flow.source(bias)):
        _pin_computed(flow, step, features, weight, bias)
    else:
        rows, columns = flow.axes(weight)[:: -1 if transposed else 1]
        if (inputs := flow.join(step, features, columns)) is not None:
            flow.consumers.append(Consumer(step, name, inputs, weight, bias, transposed))
        outputs = flow.join(step, rows, *(flow.axes(bias) if bias else ()))
        if rows is not None:
            dim = next(d for d, a in enumerate(flow.axes(source)) if a is not None and rows[0] in a)
            _produce(flow, step, source, dim)
    flow.give(step.outputs[0], [*leading, outputs])


def _pin_computed(flow: Flow, step: Step, inputs: Axis, *weights: Value | None) -> None:
    reason = f"{step} has a weight that is computed, and not a parameter"
    flow.pin(inputs, reason)
    flow.pin_all([weight for weight in weights if weight], reason)


def _produce(
    flow: Flow,
    step: Step,
    weight: Value,
    dim: int,
    outputs: Axis = None,
    depthwise: bool = False,
    biases: tuple[Tensor, ...] = (),
) -> None:
    if (axis := flow.axes(weight)[dim]) is not None and weight.held is not None:
        labels = axis.reshape([-1 if d == dim else 1 for d in range(len(weight.shape))])
        outputs = axis if outputs is None else outputs
        flow.produce(Producer(weight.held, labels, outputs, step, depthwise, biases))


def embedding(flow: Flow, step: Step) -> None:
    weight, indices = step.inputs
    if weight.held is None:
        return _pin_computed(flow, step, None, weight, indices)
    rows, features = flow.axes(weight)
    flow.pin(rows, f"{step} picks them by position")
    _produce(flow, step, weight, 1)
    flow.give(step.outputs[0], [*flow.axes(indices), features])


def convolution(flow: Flow, step: Step) -> None:
    """A weight is (out, in / groups, *kernel), or if transposed (in, out / groups, *kernel)."""
    x, weight, bias = (step.arguments[name] for name in ("input", "weight", "bias"))
    groups, transposed, y = step.arguments["groups"], step.arguments["transposed"], step.outputs[0]
    (batch, inputs, *places), (whole, _, *kernel) = flow.axes(x), flow.axes(weight)
    for axis in (*places, *kernel):
        flow.pin(axis, f"{step} slides along them")
    outputs = None
    if weight.held is None or (bias and bias.held is None):
        _pin_computed(flow, step, inputs, weight, bias)
    elif groups == x.shape[1] > 1:
        outputs = _depthwise(flow, step, inputs, whole)
    else:
        grouped = _within_groups(flow, step, weight)
        columns, outputs = (whole, grouped) if transposed else (grouped, whole)
        if (inputs := flow.join(step, inputs, columns)) is not None:
            flow.consumers.append(Consumer(step, "input", inputs, weight, bias, transposed))
        if not transposed or groups == 1:
            _produce(flow, step, weight, int(transposed))
        elif grouped is not None:
            labels = grouped.reshape(groups, -1).repeat(weight.shape[0] // groups, axis=0)
            labels = labels.reshape(*labels.shape, *[1] * len(kernel))
            flow.produce(Producer(weight.held, labels, grouped, step))
        for axis in (whole, grouped) if groups > 1 else ():
            _balance(flow, step, axis, groups)
    outputs = flow.join(step, outputs, *(flow.axes(bias) if bias else ()))
    flow.give(y, [batch, outputs, *[None] * len(places)])


def _depthwise(flow: Flow, step: Step, inputs: Axis, whole: Axis) -> Axis:
    """Each input is a group, which goes with all of its outputs."""
    count = step.outputs[0].shape[1] // step.arguments["groups"]
    outputs = None if inputs is None else inputs.repeat(count)
    if flow.join(step, inputs if step.arguments["transposed"] else outputs, whole) is not None:
        _produce(flow, step, step.arguments["weight"], 0, outputs, depthwise=True)
    return outputs


def _within_groups(flow: Flow, step: Step, weight: Value) -> Axis:
    """Labels for dimension 1 of the weight, of which each group has its own."""
    groups, own = step.arguments["groups"], flow.axes(weight)[1]
    if groups == 1 or own is None:
        return own
    if id(weight.held) not in flow.grouped:
        flow.grouped[id(weight.held)] = flow.fresh(groups * len(own)).reshape(groups, -1)
    return flow.grouped[id(weight.held)].ravel()


def _balance(flow: Flow, step: Step, axis: Axis, groups: int) -> None:
    if axis is not None:
        flow.balances.append(Balance(np.split(axis, groups), f"{step} has {groups} equal groups"))


def per_channel(flow: Flow, step: Step) -> None:
    """BatchNorm, InstanceNorm, GroupNorm and PReLU: one number for each index of dimension 1."""
    x, *vectors = step.inputs
    axes = flow.axes(x)
    if len(axes) > 1:
        own = (flow.axes(vector)[0] for vector in vectors if vector.shape not in ((), (1,)))
        axes[1] = flow.join(step, axes[1], *own)
    if step.name != "prelu":
        flow.norms.append((step, [axes[1]]))
        for axis in (axes[0], *axes[2:]):
            flow.pin(axis, f"{step} takes statistics across them")
    if step.name == "group_norm":
        _balance(flow, step, axes[1], step.arguments["num_groups"])
    flow.give(step.outputs[0], axes)


def layer_norm(flow: Flow, step: Step) -> None:
    axes = broadcast(flow, step, step.inputs, step.outputs[0].shape)
    flow.norms.append((step, axes[-len(step.arguments["normalized_shape"]) :]))
    flow.give(step.outputs[0], axes)


def recurrent(flow: Flow, step: Step) -> None:
    """Each layer and direction has units of its own, and all must keep equally many."""
    given, name = step.arguments, "data" if "data" in step.arguments else "input"
    states = given["hx"] if isinstance(given["hx"], list) else [given["hx"]]
    directions, size = 1 + given["bidirectional"], states[0].shape[-1]
    each = len(given["params"]) // (given["num_layers"] * directions)
    if each % 2 or size == 1 or any(weight.held is None for weight in given["params"]):
        return unknown(flow, step)  # an odd count has a projection
    *leading, inputs = flow.axes(given[name])
    units: list[Labels] = []
    for first in range(0, len(given["params"]), each):
        if units and len(units) % directions == 0:
            inputs = np.concatenate(units[-directions:])
        ih, hh, *biases = given["params"][first : first + each]
        if flow.join(step, inputs, flow.axes(ih)[1]) is not None and len(units) < directions:
            assert inputs is not None
            flow.consumers.append(Consumer(step, name, inputs, ih, biases[0] if biases else None))
        units.append(_units(flow, step, ih, hh, biases))
    flow.balances.append(Balance(units, f"{step} has one hidden size"))
    for state in states:
        flow.join(step, flow.axes(state)[-1], *(units[:1] if state in flow.uniform else units))
    for axis in (*leading, *(axis for state in states for axis in flow.axes(state)[:-1])):
        flow.pin(axis, f"{step} runs along them")
    flow.give(step.outputs[0], [*[None] * len(leading), np.concatenate(units[-directions:])])
    for output in step.outputs[1:]:
        flow.give(output, [None, None, units[0]])
        flow.stacked[output] = units


def recurrent_cell(flow: Flow, step: Step) -> None:
    given = step.arguments
    states = given["hx"] if isinstance(given["hx"], list) else [given["hx"]]
    ih, hh, *biases = filter(None, (given[name] for name in ("w_ih", "w_hh", "b_ih", "b_hh")))
    if hh.shape[1] == 1 or any(weight.held is None for weight in (ih, hh, *biases)):
        return unknown(flow, step)
    if (inputs := flow.join(step, flow.axes(given["input"])[1], flow.axes(ih)[1])) is not None:
        flow.consumers.append(Consumer(step, "input", inputs, ih, given["b_ih"]))
    units = _units(flow, step, ih, hh, biases)
    flow.join(step, units, *(flow.axes(state)[1] for state in states))
    batch = flow.join(step, *(flow.axes(value)[0] for value in (given["input"], *states)))
    for output in step.outputs:
        flow.give(output, [batch, units])


def _units(flow: Flow, step: Step, ih: Value, hh: Value, biases: list[Value]) -> Labels:
    """A unit has a row in each gate, and a column in the recurrent weight."""
    units = flow.axes(hh)[1]
    assert units is not None
    rows = np.tile(units, hh.shape[0] // len(units))
    flow.join(step, rows, *(flow.axes(value)[0] for value in (ih, hh, *biases)))
    held = tuple(bias.held for bias in biases if bias.held is not None)
    for weight in (ih, hh):
        _produce(flow, step, weight, 0, units, biases=held)
    return units

"""What shrinking changed, as plain data, and how to give a fresh model the same structure.

{"format": 1, "modules": {"fc": {"shapes": {"weight": [4, 8]}, "sizes": {"out_features": 4}}}}
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from workbench._errors import InputError, about, require_choice
from workbench.surgery import sizes
from workbench.surgery.edits import MARK, Edits
from workbench.surgery.sizes import Shape, Size

FORMAT = 1


def structure(model: nn.Module) -> dict[str, Any]:
    """JSON-able, and empty for a model that was never shrunk."""
    modules = {}
    for name, module in model.named_modules():
        if changed := vars(module).get(MARK):
            parts: dict[str, Any] = {
                "shapes": sizes.shapes_of(module),
                "sizes": sizes.sizes_of(module),
            }
            modules[name] = {
                part: {k: v if isinstance(v, int) else [*v] for k, v in own.items() if k in changed}
                for part, own in parts.items()
            }
    return {"format": FORMAT, "modules": modules} if modules else {}


@dataclass(frozen=True)
class _Change:
    module: Any
    shapes: dict[str, Shape]
    sizes: dict[str, Size]


@dataclass(frozen=True)
class Resize:
    """A checked change of structure. `shapes` has every tensor of the state_dict afterwards."""

    shapes: dict[str, Shape]
    _changes: list[_Change]

    def apply(self) -> None:
        """Each tensor keeps its leading entries, and a new bias is zero: load the weights next."""
        with Edits() as edits:
            for change in self._changes:
                module = change.module
                for name, shape in change.shapes.items():
                    if (tensor := getattr(module, name)) is None:
                        edits.add_bias(module, module.weight.new_zeros(shape))
                    elif tensor.shape != shape:
                        edits.replace(tensor, tensor.data[tuple(map(slice, shape))].clone())
                    edits.mark(module, name)
                for name, size in change.sizes.items():
                    edits.set_size(module, name, size)
            edits.commit()


def plan_resize(model: nn.Module, record: Any) -> Resize:
    """Changes nothing, and does not trust `record`, which can only make sizes smaller."""
    modules, changes = dict(model.named_modules()), []
    for name, entry in _entries(record).items():
        require_choice("module in the shrunk structure", name, modules)
        with about(f"the shrunk structure of {name or 'the model'}"):
            changes.append(_checked(modules[name], entry))
    wanted = {change.module: change.shapes for change in changes}
    after: dict[int, Shape] = {}
    gained = {}
    for name, module in model.named_modules(remove_duplicate=False):
        for own, shape in (sizes.shapes_of(module) | wanted.get(module, {})).items():
            key, tensor = f"{name}.{own}".lstrip("."), getattr(module, own)
            if tensor is None:
                gained[key] = shape
            elif after.setdefault(id(tensor), shape) != shape:
                raise InputError(f"the shrunk structure gives the tied tensor {key} two shapes.")
    state = {k: t for k, t in model.state_dict(keep_vars=True).items() if hasattr(t, "shape")}
    return Resize({k: after.get(id(t), tuple(t.shape)) for k, t in state.items()} | gained, changes)


def _entries(record: Any) -> Mapping[str, Any]:
    if isinstance(record, Mapping) and not record:
        return {}
    found = record.get("format") if isinstance(record, Mapping) else None
    if type(found) is int and found != FORMAT:
        raise InputError(
            f"the shrunk structure has format {found}, and this version reads format {FORMAT}. "
            "Upgrade sparse-workbench."
        )
    if type(found) is not int or not isinstance(record.get("modules"), Mapping):
        raise InputError("the shrunk structure must be a mapping with `format` and `modules`.")
    return record["modules"]


def _checked(module: nn.Module, entry: Any) -> _Change:
    parts = ("shapes", "sizes")
    if not (isinstance(entry, Mapping) and all(isinstance(entry.get(p), Mapping) for p in parts)):
        raise InputError("it must hold the mappings `shapes` and `sizes`.")
    present = sizes.shapes_of(module)
    new_sizes = _no_larger("size", entry["sizes"], sizes.sizes_of(module))
    room = dict(present)
    if sizes.can_gain_bias(module) and "weight" in present:
        room["bias"] = sizes.shapes_for(module, {})["bias"]
    new_shapes = _no_larger("tensor", entry["shapes"], room)
    expected = sizes.shapes_for(module, new_sizes)
    for name, shape in (present | new_shapes).items():
        if expected.get(name, shape) != shape:
            raise InputError(f"{name} would have shape {shape}, which its sizes contradict.")
    return _Change(module, new_shapes, new_sizes)


def _no_larger(kind: str, given: Mapping[str, Any], present: Mapping[str, Any]) -> dict[str, Any]:
    checked = {}
    for name, value in given.items():
        require_choice(kind, name, present)
        checked[name] = sizes.as_size(value)
        if not _fits(checked[name], present[name]):
            raise InputError(
                f"{kind} {name} is {present[name]} in this model, and cannot shrink to "
                f"{value!r:.60}. Is it the right model?"
            )
    return checked


def _fits(new: Size | None, old: Size) -> bool:
    if isinstance(new, tuple) and isinstance(old, tuple):
        return len(new) == len(old) and all(map(_fits, new, old))
    return isinstance(new, int) and isinstance(old, int) and (new == old or 0 < new < old)

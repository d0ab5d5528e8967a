"""`storage=sparse`: builds a config's model with compressed layers, if training it can fit."""

from collections.abc import Callable
from typing import Any

from torch import nn

from workbench._build import build_part
from workbench._errors import InputError
from workbench.native.memory import total_bytes
from workbench.nn.compressed import masks
from workbench.nn.compressed.linear import compressed_layers
from workbench.nn.compressed.structure import index_bytes
from workbench.patterns import parse_pattern
from workbench.patterns._adjustable import lacks_sparsity
from workbench.sparsity.compressed import admission, building
from workbench.sparsity.interface.method import Method
from workbench.training.config.settings import Settings
from workbench.training.runtime.cuda_graphs import CUDA_GRAPHS

_TRAINING_COPIES = 4  # a weight, its gradient, and Adam's two moments
_PLACE_BYTES = 4


def check(settings: Settings, sharded: bool) -> None:
    needs = {
        "shrink.at": settings.shrink.times,
        "lora": settings.lora,
        "permute": settings.permute,
        f"init_with={settings.init_with}": settings.init_with != "weights",
        "trainer.parallel=fsdp": sharded,
        f"trainer.compile={CUDA_GRAPHS}": settings.trainer.compile == CUDA_GRAPHS,
    }
    if settings.storage == "sparse" and (key := next((key for key in needs if needs[key]), None)):
        raise InputError(f"{key} needs dense weights, and storage=sparse keeps none.")


def allocation_for(model: nn.Module, settings: Settings, method: Method) -> Any:
    """A run stores `auto` as the method's own allocation, which compressed layers may refuse."""
    stands_for_auto = settings.resume and settings.allocation == method.default_allocation()
    if stands_for_auto and settings.allocation != "erk" and compressed_layers(model):
        return "auto"
    return build_part("allocation", settings.allocation)


def compressed_model(
    make: Callable[[], nn.Module],
    settings: Settings,
    method: Method,
    excluded: Callable[[nn.Module], Any],
) -> nn.Module:
    allocation = build_part("allocation", settings.allocation)
    admission.check_method(method, allocation, "storage=sparse keeps no dense weight")
    pattern = parse_pattern(
        build_part("pattern", settings.pattern), settings.sparsity, settings.algorithm
    )

    def planning(model: nn.Module) -> building.Plan:
        layers = build_part("layers", settings.layers)
        plan = building.plan(model, pattern, layers, excluded(model), allocation == "erk")
        if not (plan or compressed_layers(model)):
            raise InputError("storage=sparse compresses Linear layers, and this run prunes none.")
        _require_room(model, plan, bool(settings.trainer.steps))
        return plan

    return building.build(make, planning)


def _require_room(model: nn.Module, plan: building.Plan, trains: bool) -> None:
    copies, size = _TRAINING_COPIES if trains else 1, 0
    weights = {model.get_submodule(name).get_parameter("weight"): name for name in plan}
    shapes = building.shapes_in(model, plan)
    for weight in model.parameters():
        count, indices = weight.numel(), 0
        if (name := weights.get(weight)) is not None:
            masks.require_storable(pattern := plan[name])
            if pattern.sparsity is None:
                raise lacks_sparsity(pattern)
            rows, columns = shapes[name]
            count = masks.room_for(pattern, shapes[name])
            indices = index_bytes(columns) + trains * (index_bytes(rows) + _PLACE_BYTES)
        size += count * (copies * weight.itemsize + indices)
    if size > total_bytes():
        what = "its weights, gradients and optimizer state" if trains else "its weights"
        raise InputError(
            f"even with storage=sparse, {what} would need {size:,} bytes ({size / 1e9:,.1f} GB), "
            f"and this machine has {total_bytes() / 1e9:,.1f} GB. Raise the sparsity."
        )

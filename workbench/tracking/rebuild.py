"""A run's model, made again from its files."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from workbench._build import build
from workbench._errors import InputError
from workbench.surgery.resize import plan_resize


def rebuilt(
    path: Path, config: Mapping[str, Any], summary: Mapping[str, Any], into: nn.Module | None
) -> nn.Module:
    state, structure = _weights(path, summary)
    if into is None:
        node = config["model"]
        if "_target_" not in node:
            raise InputError(
                "this run's model was given in Python. "
                "Build one like it, and call run.model(into=it)."
            )
        with torch.random.fork_rng(devices=[]):
            into = build("model", node, summary.get("sizes") or build("data", config["data"]).sizes)
    resize = plan_resize(into, structure)
    shapes = {key: tuple(value.shape) for key, value in state.items()}
    if odd := sorted({key for key, _ in shapes.items() ^ resize.shapes.items()}):
        raise InputError(f"the model and the run's weights differ in {', '.join(odd[:5])}.")
    resize.apply()
    into.load_state_dict(state)
    return into.eval()


def _weights(path: Path, summary: Mapping[str, Any]) -> tuple[dict[str, Tensor], Any]:
    """The final ones, or those of the newest checkpoint if the run did not get that far. With them
    comes the structure of the model at that time."""
    final, checkpoints = path / "model.safetensors", sorted(path.glob("checkpoints/step-*.pt"))
    if not (final.exists() or checkpoints):
        raise InputError(f"{path} has no weights yet: it has not reached its first checkpoint.")
    try:
        if final.exists():
            return safetensors.torch.load_file(final), summary.get("structure", {})
        checkpoint = torch.load(checkpoints[-1], weights_only=True)
        return checkpoint["model"], checkpoint.get("structure", {})
    except (
        OSError,
        RuntimeError,
        EOFError,
        pickle.UnpicklingError,
        safetensors.SafetensorError,
    ) as error:
        raise InputError(f"cannot read the weights of {path}: {error}.") from None

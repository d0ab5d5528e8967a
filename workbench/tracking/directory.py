"""Writes a run directory. docs/runs.md describes the format."""

import itertools
import json
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from omegaconf import OmegaConf
from torch import Tensor
from torch.utils._pytree import tree_map_only

from workbench._errors import InputError
from workbench._files import open_atomically, write_atomically
from workbench.sparsity.sparsifier import Sparsifier
from workbench.tracking.environment import describe_environment
from workbench.tracking.matrices import orientations
from workbench.tracking.run import FORMAT
from workbench.tracking.snapshots import step_file, steps_in, thin, write_snapshot, write_weights

DEFAULT_PARENT = "runs"
_CHECKPOINTS_KEPT = 2


def require_free(out: str) -> None:
    path = Path(out).expanduser()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise _taken(out)


def _taken(out: str) -> InputError:
    return InputError(
        f"out: {out} already exists and is not an empty folder, and a run never overwrites "
        "anything. Choose another, or set out=null for a fresh name."
    )


def claim(out: str | None, name: str) -> Path:
    """A directory that is this run's alone, even if several processes ask at once."""
    try:
        if out is not None:
            require_free(out)
            path = Path(out).expanduser().absolute()
            if not _try_claim(path):
                raise _taken(out)
            return path
        return next(filter(_try_claim, map(Path.absolute, fresh_paths(name))))
    except OSError as error:
        raise InputError(
            f"cannot create the run directory ({error}). Choose another `out`."
        ) from None


def fresh_paths(name: str) -> Iterator[Path]:
    """Where a run of this name may go, in the order to try them."""
    stem = re.sub(r"[^\w.-]+", "-", name) + time.strftime("-%Y%m%d-%H%M%S")
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return (Path(DEFAULT_PARENT, own) for own in names)


def _try_claim(path: Path) -> bool:
    path.mkdir(parents=True, exist_ok=True)
    try:
        (path / "metrics.jsonl").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class RunDirectory:
    def __init__(self, path: Path, config: dict[str, Any], hardware: Mapping[str, str]) -> None:
        self.path = path
        self.summary: dict[str, Any] = {
            "format": FORMAT,
            "status": "running",
            "step": 0,
            "metrics": {},
            "layers": {},
            "environment": {**describe_environment(), **hardware},
        }
        for folder in ("masks", "weights", "checkpoints"):
            (path / folder).mkdir()
        write_atomically(path / "config.yaml", OmegaConf.to_yaml(config).encode())
        self.update()

    def update(self, **fields: Any) -> None:
        self.summary.update(fields)
        write_atomically(self.path / "summary.json", json.dumps(self.summary, indent=1).encode())

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")
        # A histogram is logged whole, without its empty bins.
        earlier = {key: v for key, v in self.summary["metrics"].items() if "/groups/" not in key}
        self.update(step=step, metrics={**earlier, **metrics})

    def save_snapshot(
        self, step: int, sparsifier: Sparsifier, most: int, most_bytes: float
    ) -> None:
        """Masks come first: they may take half of the bytes, and the weights get what is left."""
        masks, mask_folder, weight_folder = (
            sparsifier.masks(),
            self.path / "masks",
            self.path / "weights",
        )
        file = step_file(mask_folder, step, ".safetensors")
        write_snapshot(file, masks, orientations(sparsifier))
        size = file.stat().st_size
        with_masks = max(2, min(most, int(most_bytes / 2 // size)))
        weight_bytes = size + sum(mask.numel() for mask in masks.values())
        with_weights = min(with_masks, int((most_bytes - with_masks * size) // weight_bytes))
        steps = thin(steps_in(mask_folder), with_masks)
        _keep_only(mask_folder, steps)
        if with_weights > 0:
            write_weights(step_file(weight_folder, step, ".safetensors"), sparsifier.latent())
            _keep_only(
                weight_folder, thin(sorted({*steps} & {*steps_in(weight_folder)}), with_weights)
            )

    def save_checkpoint(self, step: int, state: Mapping[str, Any]) -> None:
        with open_atomically(step_file(self.path / "checkpoints", step, ".pt")) as file:
            portable = tree_map_only(Tensor, Tensor.cpu, state)
            torch.save({"format": FORMAT, "step": step, **portable}, file)
        for old in sorted(self.path.glob("checkpoints/step-*.pt"))[:-_CHECKPOINTS_KEPT]:
            old.unlink()

    def save_model(self, state: Mapping[str, Tensor]) -> None:
        # Copied, because safetensors refuses tied weights and we keep every key.
        tensors = {k: t.to("cpu", copy=True).contiguous() for k, t in state.items()}
        # One key only: safetensors writes several in any order, and equal runs should hash alike.
        content = safetensors.torch.save(tensors, {"format": "pt"})
        write_atomically(self.path / "model.safetensors", content)


def _keep_only(folder: Path, steps: list[int]) -> None:
    for step in set(steps_in(folder)) - set(steps):
        step_file(folder, step, ".safetensors").unlink()

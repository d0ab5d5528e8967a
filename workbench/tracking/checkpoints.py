"""Checkpoints: `step-N.pt`, and for a sharded model `step-N.shards/` beside it.

The `.pt` file comes last and in one move, so a checkpoint is there whole or not at all.
"""

import os
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench._errors import InputError, say
from workbench._files import open_atomically, other_format
from workbench._internals.torch import tree_map_only
from workbench.tracking import sharded
from workbench.tracking.snapshots import step_file, steps_in

FORMAT = 1

Checkpoint = dict[str, Any]


class Damaged(InputError):
    """A checkpoint is not as it was written."""


def steps(run: Path) -> list[int]:
    return steps_in(run / "checkpoints", ".pt")


def file_of(run: Path, step: int) -> Path:
    return step_file(run / "checkpoints", step, ".pt")


def save(run: Path, step: int, state: Mapping[str, Any], kept: int, writes: bool) -> None:
    """Every rank calls this. One `writes`, and the others add only their shards."""
    file = file_of(run, step)
    state = sharded.write(file.with_suffix(".shards"), state, writes)
    if not writes:
        return
    with open_atomically(file) as draft:
        portable = tree_map_only(Tensor, Tensor.cpu, state)
        try:
            torch.save({"format": FORMAT, "step": step, **portable}, draft)
        except RuntimeError as error:  # as which torch reports a failed write
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    for needed in (run / "metrics.jsonl", file.parent):  # before an older checkpoint goes
        _flush(needed)
    for old in steps(run)[:-kept]:
        file_of(run, old).unlink()
    _remove_stray_shards(run)


def read(run: Path, step: int) -> Checkpoint:
    """With whole tensors, on the CPU."""
    file = file_of(run, step)
    try:
        with zipfile.ZipFile(file) as archive:  # torch.load does not look at the checksums
            if entry := archive.testzip():
                raise ValueError(f"the checksum of {entry} is wrong")
        checkpoint = torch.load(file, weights_only=True)
        if (found := checkpoint["format"]) == FORMAT:
            return sharded.read(file.with_suffix(".shards"), checkpoint)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # damage can show as almost any
        raise Damaged(f"cannot read the checkpoint {file}: {error}.") from None
    raise other_format(file, found, FORMAT)


def newest(run: Path) -> Checkpoint | None:
    """The newest that is not damaged. None if the run has not reached its first."""
    faults = []
    for step in reversed(steps(run)):
        try:
            checkpoint = read(run, step)
        except Damaged as error:
            faults.append(str(error))
            continue
        if faults:
            say(f"{' '.join(faults)} Using that of step {step}.")
        return checkpoint
    if faults:
        raise InputError(f"{' '.join(faults)} The run has no other.")
    return None


def set_aside_after(run: Path, step: int) -> None:
    """Those that `newest` has passed over must not count among the ones to keep."""
    for later in (own for own in steps(run) if own > step):
        file_of(run, later).replace(file_of(run, later).with_suffix(".damaged"))
    _remove_stray_shards(run)


def _remove_stray_shards(run: Path) -> None:
    for folder in run.glob("checkpoints/step-*.shards"):
        if not folder.with_suffix(".pt").exists():
            shutil.rmtree(folder)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

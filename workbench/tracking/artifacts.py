"""A run directory as a W&B artifact: all but its checkpoints and the client's own files."""

import re
from pathlib import Path
from typing import Any

from workbench import _paths
from workbench._errors import InputError
from workbench.tracking import final_weights

SCHEME = "wandb://"
_CONTENTS = (
    "config.yaml",
    "summary.json",
    "metrics.jsonl",
    final_weights.NAME,
    "masks/step-*",
    "weights/step-*",
)


def upload(run: Any, path: Path) -> str:
    """Returns the address that `download` takes. Offline, the entity is not known yet."""
    import wandb

    artifact = wandb.Artifact(f"workbench-{run.id}", type="model")
    for file in (file for pattern in _CONTENTS for file in sorted(path.glob(pattern))):
        artifact.add_file(str(file), file.relative_to(path).as_posix())
    run.log_artifact(artifact)
    return f"{SCHEME}{run.entity or 'ENTITY'}/{run.project}/{run.id}"


def download(address: str) -> Path:
    """Into the cache, under the digest of its contents, since the client overwrites no file."""
    parts = address.removeprefix(SCHEME).rstrip("/").split("/")
    if len(parts) != 3 or not all(re.fullmatch(r"[^\\:.][^\\:]*", part) for part in parts):
        raise InputError(f"{address!r} must have the form {SCHEME}entity/project/id.")
    entity, project, run_id = parts
    import wandb

    try:
        artifact = wandb.Api().artifact(f"{entity}/{project}/workbench-{run_id}:latest")
        return Path(
            artifact.download(root=str(_paths.cache().joinpath("runs", artifact.digest, run_id)))
        )
    except (wandb.Error, OSError, ValueError) as error:
        raise InputError(
            f"cannot fetch {address}: {error}. It needs `wandb login`, and a run that was made "
            "with wandb.artifact=true."
        ) from None

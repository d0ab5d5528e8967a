"""Saves a W&B workspace for sparse runs: `python -m workbench.dashboard`. See docs/wandb.md."""

import argparse
import os
from collections.abc import Sequence

from workbench._command import run_and_exit
from workbench._errors import InputError, WorkbenchError
from workbench._table import table
from workbench.tracking.dashboard import outline, workspace
from workbench.tracking.wandb_mirror import DEFAULT_PROJECT, logged_in

__all__: list[str] = []


def _dashboard(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m workbench.dashboard",
        description="Saves a W&B workspace for accuracy, throughput, masks and layers.",
    )
    add = parser.add_argument
    add("--entity", default=os.environ.get("WANDB_ENTITY"), help="default: your account's")
    add(
        "--project",
        default=os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT,
        help="default: %(default)s",
    )
    add("--name", default="Sparse Workbench", help="of the saved view; default: %(default)s")
    add("--dry-run", action="store_true", help="validate and print it, with no account")
    options = parser.parse_args(words)
    try:
        built = workspace(options.entity or "ENTITY", options.project, options.name)
    except ModuleNotFoundError as error:
        raise InputError(str(error)) from None
    if options.dry_run:
        rows = [(*panel, ", ".join(metrics)) for *panel, metrics in outline(built)]
        print(f"{built.name}, in {built.entity}/{built.project}\n")
        print(table([("section", "panel", "title", "metrics"), *rows]))
        return
    if not logged_in():
        raise InputError(
            "saving a workspace needs `wandb login`. To see it without, add --dry-run."
        )
    import wandb

    try:
        built.entity = options.entity or wandb.Api().default_entity
        print(built.save().url)
    except Exception as error:  # the client's errors have no common base
        raise WorkbenchError(f"W&B did not save the workspace: {error}") from None


if __name__ == "__main__":
    run_and_exit(_dashboard)

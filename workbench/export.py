"""Exports a run's model: `python -m workbench.export RUN`. See docs/export.md."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench._build import build
from workbench._command import run_and_exit
from workbench._errors import InputError, warn
from workbench.data._dataset import as_source
from workbench.packing.export import export_model, require_free
from workbench.tracking import trust
from workbench.tracking.run import Run, load_run

__all__ = ["export_model"]

_EXAMPLES = 8


def _export(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m workbench.export",
        description="Writes a run's model as a packed file, as a stock state_dict and, if it is a "
        "Hugging Face model, as a folder for from_pretrained. Reads each back, checks its output "
        "on validation data, and prints the sizes.",
    )
    add = parser.add_argument
    add("run", metavar="RUN", help="a run directory")
    add("--trust", action="store_true", help="run whatever code its config names")
    add("--out", metavar="FOLDER", help="default: RUN/export")
    add("--onnx", action="store_true", help="write model.onnx too, and check it in onnxruntime")
    add("--overwrite", action="store_true", help="replace an earlier export in that folder")
    options = parser.parse_args(words)
    run = load_run(options.run)
    folder = run.path / "export" if options.out is None else Path(options.out).expanduser()
    require_free(folder, options.overwrite, "add --overwrite")
    _require_rebuildable(run)
    with trust.granted(options.trust):
        trust.require_harmless(run.config.get("data"), run.path, "data")
        model = run.model()
    if run.status != "finished":
        warn(f"the run's status is {run.status!r}, so these are the newest weights that it saved.")
    choices = {"overwrite": options.overwrite, "onnx": options.onnx}
    tokenizer = run.config["data"].get("tokenizer")
    report = export_model(model, folder, _example_inputs(run), tokenizer=tokenizer, **choices)
    print(f"{report}\n\nin {folder}")


def _require_rebuildable(run: Run) -> None:
    node = run.config.get("model")
    if isinstance(node, dict) and "given_in_python" in node:
        raise InputError(
            f"this run's model, a {node['given_in_python']}, was given in Python, so the command "
            "cannot build it. Build one like it, and call wb.export_model("
            "wb.load_run(RUN).model(into=model), FOLDER, example_inputs)."
        )


def _example_inputs(run: Run) -> Any:
    data = as_source(build("data", run.config.get("data")), seed=run.config.get("seed", 0))
    inputs, _ = next(data.batches("eval", _EXAMPLES))
    return inputs


if __name__ == "__main__":
    run_and_exit(_export)

"""What the mask statistics add to a real run: taking them, and writing them to disk and to W&B."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from workbench._timing import interleave
from workbench.sparsity.engine.timeline import to_steps
from workbench.tracking.directory import RunDirectory
from workbench.tracking.wandb_mirror import WandbMirror
from workbench.training.config.compose import parse_request
from workbench.training.launch import prepared, resolve

RUNS = (
    "+exp=quickstart",
    "+exp=quickstart method=dense",
    "+exp=quickstart backend=masked",
    "+exp=quickstart method=rigl pattern=unstructured sparsity=0.98",
    "+exp=gpt_s_ste",
)


def logging_row(run: str, rounds: int, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """`share` is what a row with statistics costs beyond one without, over the steps between
    rows."""
    words = [*run.split(), "trainer.device=cpu", "wandb.mode=offline", *overrides]
    settings = resolve(parse_request([]), words)
    with prepared(settings) as trainer, tempfile.TemporaryDirectory() as folder:
        config, sparsifier = settings.as_dict(), trainer.sparsifier
        directory = RunDirectory(Path(folder), config, {})
        mirror = WandbMirror(settings.wandb, Path(folder), config)
        batch, rows = next(trainer.recipe.training_batches()), iter(range(2**31))

        def log(statistics: dict[str, float]) -> None:
            number = next(rows)
            directory.log(number, {"train/loss": 1.0, **statistics})
            mirror.log(number, {"train/loss": 1.0, **statistics})

        def with_statistics() -> None:
            sparsifier._probe()
            sparsifier.report()
            log(sparsifier.stats())

        def bare() -> None:
            directory.summary["metrics"] = {}
            log({})

        def step() -> None:
            trainer.train_step(batch)

        try:
            times = interleave([step, with_statistics, step, bare], rounds)
        finally:
            mirror.finish(directory.summary)
    step_time, row, _, bare_row = map(median, times)
    interval = to_steps("log_every", settings.trainer.log_every or 0, settings.trainer.steps)
    return {
        "run": run,
        "step_ms": 1000 * step_time,
        "row_ms": 1000 * row,
        "bare_row_ms": 1000 * bare_row,
        "interval": interval,
        "share": (row - bare_row) / (interval * step_time),
    }

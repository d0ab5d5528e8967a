"""What the mask statistics add to a real run: taking them, and writing them to disk and to W&B."""

import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench._timing import interleave
from workbench.sparsity.timeline import to_steps
from workbench.tracking.directory import RunDirectory
from workbench.tracking.wandb_mirror import WandbMirror
from workbench.training.config import compose_job, parse_request
from workbench.training.launch import prepared

RUNS = (
    "+exp=quickstart",
    "+exp=quickstart method=dense",
    "+exp=quickstart backend=masked",
    "+exp=quickstart method=rigl pattern=unstructured sparsity=0.98",
)


def logging_row(run: str, rounds: int, overrides: Sequence[str] = ()) -> dict[str, Any]:
    words = [*run.split(), "trainer.device=cpu", "wandb.mode=offline", *overrides]
    config = compose_job(parse_request([]), words)
    with prepared(config) as experiment, tempfile.TemporaryDirectory() as folder:
        settings, sparsifier = experiment.settings, experiment.sparsifier
        directory = RunDirectory(Path(folder), config, {})
        mirror = WandbMirror(settings.wandb, Path(folder), config)
        batch, rows = next(experiment.training_batches()), iter(range(2**31))

        def log() -> None:
            sparsifier._probe()
            number, row = next(rows), sparsifier.stats()
            sparsifier.report()
            directory.log(number, row)
            mirror.log(number, row)

        try:
            times = interleave([lambda: experiment.learner.step(batch), log], rounds)
        finally:
            mirror.finish(directory.summary)
    step, row = map(statistics.median, times)
    interval = to_steps("log_every", settings.trainer.log_every or 0, settings.trainer.steps)
    return {
        "run": run,
        "step_ms": 1000 * step,
        "row_ms": 1000 * row,
        "interval": interval,
        "share": row / (interval * step),
    }

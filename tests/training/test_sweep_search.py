"""Hydra's own Optuna sweeper, with the real Optuna."""

from pathlib import Path

import pytest
import yaml

import workbench as wb
from tests.processes import TINY
from workbench.training.cli import run_command

RATE = "optimizer.lr=tag(log,interval(0.0001,0.1))"


def search(*words):
    quick = (*TINY, "trainer.steps=2", "backend=masked")
    run_command(["-m", *quick, "hydra/sweeper=optuna", *words])


def runs():
    return [wb.load_run(path.parent) for path in sorted(Path().rglob("summary.json"))]


@pytest.mark.processes
@pytest.mark.parametrize(
    ("goal", "pick", "out"), [("minimise", min, "study"), ("maximise", max, "null")]
)
def test_a_search_finds_the_best_and_is_not_repeated(goal, pick, out, capsys):
    trials = "hydra.sweeper.n_trials=3", "hydra.sweeper.sampler.n_startup_trials=2"
    words = RATE, "pattern=2:4,2:4t", f"+{goal}=eval/loss", f"out={out}", *trials
    search(*words)
    losses = {run.config["optimizer"]["lr"]: run.summary["metrics"]["eval/loss"] for run in runs()}
    (path,) = Path().rglob("optimization_results.yaml")
    results = yaml.safe_load(path.read_text())
    assert len(set(losses.values())) == 3 and path.with_name("sweep.csv").exists()
    assert losses[results["best_params"]["optimizer.lr"]] == pick(losses.values())
    assert f"The best eval/loss is {pick(losses.values()):.4g}" in capsys.readouterr().out
    assert len({run.summary["sweep"] for run in runs()}) == 1
    search(*words)
    assert capsys.readouterr().out.count("skipped, since") == 3 == len(runs())


@pytest.mark.processes
def test_a_job_that_diverges_ends_the_search_unless_failures_are_allowed():
    trials = "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=1"
    words = "optimizer.lr=interval(1e30,1e31)", "+minimise=eval/loss", *trials
    with (
        pytest.warns(wb.WorkbenchWarning, match="max_failure_rate=1"),
        pytest.raises(wb.TrainingError, match="1 of the sweep's 1 jobs failed"),
    ):
        search(*words)
    with pytest.raises(wb.TrainingError, match="2 of the sweep's 2 jobs failed"):
        search(*words, "hydra.sweeper.max_failure_rate=1")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (RATE, "needs one metric"),
        (f"{RATE} +maximise=test/accuracy", "only a validation metric"),
        (f"{RATE} +minimise=eval/loss hydra.sweeper.direction=maximize", "gives the direction"),
        (f"{RATE} +minimise=eval/loss hydra.sweeper.n_trials=1000000000", "from 1 to 10000"),
        (f"{RATE} +minimise=eval/loss hydra.sweeper.storage=sqlite:///a", "leave out"),
        ("+minimise=eval/loss", "nothing to search"),
        ("+minimise=eval/loss seed=0,1", "the luckiest"),
        pytest.param(
            "+minimise=eval/loss optimizer.lr=tag(log,interval(0,1))",
            "Optuna refuses",
            marks=pytest.mark.processes,
        ),
    ],
)
def test_a_bad_search_runs_nothing(words, message):
    with pytest.raises(wb.InputError, match=message):
        search(*words.split())
    assert not list(Path().iterdir())

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.processes import TINY
from workbench.training.cli import run_command
from workbench.training.config.compose import Request
from workbench.training.sweep.expansion import expand

QUICK = (*TINY, "trainer.steps=2", "backend=masked")


def sweep(*words):
    run_command(["-m", *QUICK, *words])


def summaries():
    """Every run here, and when it was last written to."""
    return {path.parent: path.stat().st_mtime_ns for path in Path().rglob("summary.json")}


def test_the_table_has_the_mean_and_spread_over_seeds(capsys):
    sweep("method=ste,magnitude", "seed=0,1", "out=study")
    said, runs = capsys.readouterr().out, [wb.load_run(f"study/{job}") for job in range(4)]
    rows = list(csv.DictReader(Path("study/sweep.csv").read_text().splitlines()))
    assert [(row["method"], row["finished"]) for row in rows] == [("ste", "2"), ("magnitude", "2")]
    for row, own in zip(rows, (runs[:2], runs[2:]), strict=True):
        losses = np.array([run.summary["metrics"]["test/loss"] for run in own])
        mean, spread = losses.mean(), losses.std(ddof=1)
        assert float(row["test/loss_mean"]) == pytest.approx(mean, rel=1e-12)
        assert float(row["test/loss_std"]) == pytest.approx(spread, rel=1e-12) and spread > 0
        assert f"{mean:.4g} ± {spread:.2g}" in said
    alone = wb.train(*QUICK, "method=magnitude", "seed=1").path
    assert len({(path / "model.safetensors").read_bytes() for path in (alone, runs[3].path)}) == 1


@pytest.mark.parametrize("out", ["null", "study", "study/s${seed}"])
def test_a_repeated_sweep_runs_only_what_is_new(out, capsys):
    sweep("seed=1", f"out={out}")
    first = summaries()
    sweep("seed=0,1,1", f"out={out}")
    second = summaries()
    assert len(first) == 1 and len(second) == 2 and first.items() <= second.items()
    capsys.readouterr()
    sweep("seed=0,1", f"out={out}", "wandb.project=elsewhere")
    said = capsys.readouterr().out
    assert summaries() == second and said.count("skipped, since") == 2 and "2/2" in said
    assert len({wb.load_run(path).summary["sweep"] for path in second}) == 1


def test_a_run_of_another_config_is_never_taken_for_the_job():
    sweep("out=study")
    sweep("out=study", "optimizer.lr=0.5")
    shutil.rmtree("study/0")
    shutil.copytree("study/1", "study/0")
    sweep("out=study")
    rates = [wb.load_run(f"study/{job}").config["optimizer"]["lr"] for job in range(3)]
    assert rates[0] == rates[1] == 0.5 != rates[2]
    with pytest.raises(wb.InputError, match="already exists"):
        sweep("out=study/0,study/3")


def test_an_experiment_file_may_hold_the_sweep():
    Path("mine/exp").mkdir(parents=True)
    Path("mine/exp/grid.yml").write_text(
        "defaults: [smoke]\nhydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n"
        "      pattern: 2:4\n      seed: 3,4\n"
    )
    run_command(["--config-dir", "mine", "+exp=grid", *QUICK[1:]])
    configs = [wb.load_run(path).config for path in summaries()]
    assert sorted((own["pattern"], own["seed"]) for own in configs) == [("2:4", 3), ("2:4", 4)]


def test_the_largest_sweep_expands_and_keeps_other_words_as_typed():
    words = ["name=1.10", "seed=range(0,100)", "optimizer.lr=range(0,100)"]
    jobs = expand(Request(words, True, None, None, "config", []))
    assert len(jobs) == 10_000 and jobs[-1] == ["name=1.10", "seed=99", "optimizer.lr=99"]


def test_a_record_from_a_later_version_is_refused():
    Path("runs/.sweeps/jobs").mkdir(parents=True)
    Path("runs/.sweeps/jobs/a.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(wb.InputError, match="a.json has format 2"):
        sweep()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("pattern=2:4,4:2", r"job 1 \(pattern=4:2\): .*'4:2'"),
        ("name=???", "Missing mandatory value.* name"),
        ("method=glob(nothing*)", "no jobs"),
        ("seed=range(0,1000000000)", "more than 10,000 jobs"),
        ("seed=shuffle(range(0,1000000000)) seed=1,2", "more than 10,000 jobs"),
        ("seed=range(0,101) optimizer.lr=range(0,1,0.01)", "more than 10,000 jobs"),
        ("optimizer.lr=range(0,inf)", "more than 10,000 jobs"),
        ("optimizer.lr=interval(0,1)", "search it with -m hydra/sweeper=optuna"),
        ("hydra/launcher=jobib", "Did you mean 'joblib'"),
        ("hydra/launcher=joblib hydra.launcher.n_jobs=0", "n_jobs must be"),
        ("hydra/launcher=joblib hydra.launcher.n_jobs=1,2", "cannot be swept"),
        ("hydra.launcher.n_jobs=2", "no key hydra.launcher.n_jobs"),
        ("hydra/launcher=submitit_local hydra.launcher.tasks_per_node=2", "one process"),
        ("hydra/launcher=submitit_slurm", "no srun"),
    ],
)
def test_a_bad_sweep_runs_nothing(words, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(wb.InputError, match=message):
        sweep(*words.split())
    assert not list(Path().iterdir())

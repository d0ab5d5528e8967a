"""Sweeps whose jobs run in other processes."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml
from joblib.externals.loky import get_reusable_executor
from wandb.wandb_agent import Agent

import workbench as wb
from tests.processes import CHECKOUT, TINY
from workbench.training.cli import run_command

# An optimizer that notes each step, and in the third has something happen to its process.
MISHAPS = """
import os, signal, time
from pathlib import Path
import torch

def wait_until(condition):
    for _ in range(2400):
        if condition():
            return
        time.sleep(0.05)
    raise TimeoutError

def interrupt_the_command():
    told, handler = [], signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, lambda *arguments: (told.append(1), handler(*arguments)))
    os.kill(int(os.environ["COMMAND_PID"]), signal.SIGINT)
    wait_until(lambda: told)

class AdamW(torch.optim.AdamW):
    def __init__(self, params, mishap, **options):
        super().__init__(params, **options)
        self.mishap, self.log = mishap, Path(__file__).with_name(f"{mishap}.log")

    def step(self, closure=None):
        super().step(closure)
        step = int(next(iter(self.state.values()))["step"])
        with self.log.open("a") as file:
            print(step, file=file)
        if step == 3:
            self.suffer(first_time=self.log.read_text().count("3") == 1)

    def suffer(self, first_time):
        if self.mishap == "preempted":
            signal.raise_signal(signal.SIGUSR2)
        elif self.mishap == "killed" and first_time:
            wait_until(lambda: any("3" in log.read_text() for log in self.others()))
            os.kill(os.getpid(), signal.SIGKILL)
        elif self.mishap == "bystander":
            wait_until(lambda: not first_time)  # joblib kills it too
            interrupt_the_command()

    def others(self):
        return set(self.log.parent.glob("*.log")) - {self.log}
"""
JOB = (*TINY, "backend=masked", "trainer.checkpoint_every=0")
NO_TIME_OUTS = "+hydra.launcher.max_num_timeout=0"  # as on Slurm, by default
LATE = "hydra.launcher.timeout_min=9"  # by submitit's own rule, it has timed out from the start
EACH_STEP_ONCE = list("123456")


@pytest.fixture(autouse=True)
def _project(monkeypatch):
    Path("project/conf").mkdir(parents=True)
    Path("project/mishaps.py").write_text(MISHAPS)
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    monkeypatch.setenv("COMMAND_PID", str(os.getpid()))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mishaps", None)
    get_reusable_executor(reuse=True).shutdown(kill_workers=True)


def sweep(mishaps, *words):
    own = "optimizer._target_=mishaps.AdamW", f"+optimizer.mishap={mishaps}"
    run_command(["-m", "--config-dir", "project/conf", *JOB, *own, "out=study", *words])


def steps(mishap):
    return Path(f"project/{mishap}.log").read_text().split()


def same_as_an_undisturbed_run(path):
    paths = Path(path), wb.train(*JOB).path
    return len({(own / "model.safetensors").read_bytes() for own in paths}) == 1


@pytest.mark.processes
def test_joblib_goes_on_after_a_kill_and_checkpoints_at_ctrl_c():
    with pytest.raises(KeyboardInterrupt):
        sweep("bystander,killed", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    assert wb.load_run("study/0").status == "interrupted"
    sweep("bystander,killed")
    assert steps("bystander") == steps("killed") == ["1", "2", "3", *EACH_STEP_ONCE]
    assert same_as_an_undisturbed_run("study/0")


@pytest.mark.processes
def test_submitit_requeues_a_preempted_job_and_waits_past_a_killed_one():
    with pytest.raises(wb.TrainingError, match=r"1 of .*\n  job 0 .*killed"):
        sweep("killed,preempted", "hydra/launcher=submitit_local", NO_TIME_OUTS, LATE)
    assert [wb.load_run(f"study/{job}").status for job in (0, 1)] == ["failed", "finished"]
    assert steps("preempted") == EACH_STEP_ONCE and same_as_an_undisturbed_run("study/1")


@pytest.mark.processes
def test_an_import_error_on_a_node_is_named(monkeypatch):
    Path("node").mkdir()
    Path("node/hydra.py").write_text("raise ImportError('not on this node')")
    monkeypatch.setenv("PYTHONPATH", str(Path("node").absolute()))
    with pytest.raises(wb.TrainingError, match="job 0: ImportError: not on this node: see"):
        sweep("none", "hydra/launcher=submitit_local")


@pytest.mark.processes
def test_wandbs_agent_runs_the_example_sweep():
    example = yaml.safe_load((CHECKOUT / "experiments/wandb_sweep/sweep.yaml").read_text())
    chosen = {key: own.get("min") or own["values"][0] for key, own in example["parameters"].items()}
    arguments = {key: {"value": value} for key, value in chosen.items()}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with mock.patch.dict(os.environ, PATH=path, WANDB_SWEEP_ID="sweep1"):
        os.environ.pop("WANDB_SERVICE", None)
        agent = Agent(api=None, queue=None)
        agent._sweep_command = [*example["command"], *TINY[1:], "wandb.mode=auto", "out=run"]
        agent._command_run({"run_id": "trial1", "program": example["program"], "args": arguments})
        assert agent._run_processes["trial1"].wait() == 0
    run = wb.load_run("run")
    assert run.config["pattern"] == "2:4"
    assert (run.config["method"]["decay"], run.config["optimizer"]["lr"]) == (1e-5, 3e-4)
    assert run.summary["wandb"]["id"] == "trial1"
    assert example["metric"]["name"] in run.summary["metrics"]

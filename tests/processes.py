"""Real processes, and the smallest real runs."""

import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
TINY = (
    "+exp=smoke",
    "model.width=16",
    "data.context=8",
    "data.eval_windows=4",
    "trainer.device=cpu",
    "trainer.steps=6",
    "trainer.batch_size=4",
    "trainer.compare_dense=false",
    "trainer.progress=false",
    "wandb.mode=disabled",
)


def start(*command, **environment):
    """A value of None takes a variable out of the environment."""
    merged = {**os.environ, "PYTHONPATH": str(CHECKOUT), "WANDB_SERVICE": None, **environment}
    return subprocess.Popen(
        list(map(str, command)),
        env={key: str(value) for key, value in merged.items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    try:
        stdout, stderr = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode == status, stdout + stderr
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def run(*command, status=0, **environment):
    return finish(start(*command, **environment), status)


def python(*arguments, status=0, **environment):
    return run(sys.executable, *arguments, status=status, **environment)

import contextlib
import shutil

import pytest

import workbench as wb
from tests.processes import TINY


@pytest.fixture(scope="session")
def _trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    words = [
        *TINY,
        "optimizer.lr=0.05",
        "pattern=2:4",
        "trainer.eval_every=2",
        "trainer.log_every=1",
    ]
    with contextlib.chdir(folder):
        for method, seed in (("ste", 0), ("ste", 1), ("magnitude", 0), ("dense", 0)):
            wb.train(*words, f"method={method}", f"seed={seed}", f"out=runs/{method}-{seed}")
    return folder


@pytest.fixture
def run(_trained):
    """ste-0, in a fresh copy of `runs/` that also holds ste-1, magnitude-0 and dense-0."""
    shutil.copytree(_trained / "runs", "runs")
    return wb.load_run("runs/ste-0")

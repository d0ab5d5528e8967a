"""An installed copy trains from outside the checkout, on kernels that it compiles itself."""

import sys
import sysconfig
from pathlib import Path

import pytest

import workbench as wb
from tests.processes import CHECKOUT, python, run

pytestmark = pytest.mark.install


def wheel():
    python("-m", "build", "--outdir", "dist", CHECKOUT)  # by way of the source distribution
    return next(Path("dist").absolute().glob("*.whl"))


def git_url():
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_smoke_runs(source):
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    own, clean = Path("env/bin/python").absolute(), {"PYTHONPATH": None}
    python("-m", "pip", "--python", own, "install", "--no-deps", source(), **clean)
    # The dependencies are borrowed. A path in a .pth file does not bring the editable install.
    (next(Path("env").glob("lib/*/site-packages")) / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    where = run(own, "-c", "from workbench import _paths; print(_paths.shipped('conf'))", **clean)
    assert Path(where.stdout.strip()).is_relative_to(Path("env").absolute())

    words = "+exp=smoke", "backend=cpu", "trainer.compare_dense=false", "out=run"
    said = run(own, "-m", "workbench.run", *words, WORKBENCH_CACHE="new", **clean)
    summary = wb.load_run("run").summary
    assert "compiling" in said.stderr and summary["status"] == "finished"
    assert summary["layers"]["blocks.0.mlp.up.weight"]["backend"] == "cpu"

"""Someone else's run directory is data."""

import json
import sys
from pathlib import Path

import pytest
import yaml

import workbench as wb
from tests.processes import TINY, python
from tests.training.small import assert_same_bits, cut_back, train
from workbench import export
from workbench.tracking import trust

MAKES_A_FOLDER = {"_target_": "os.makedirs", "name": "made"}
OWN = """
import functools, os
from os import makedirs
from tests.training.small import Net
def factory(): return Net()
partial, hidden = functools.partial(Net), functools.partial(os.makedirs, "made")
"""


def shared(changes, summary=None):
    path = cut_back(train(), 9, "shared")
    config = yaml.safe_load((path / "config.yaml").read_text()) | changes
    (path / "config.yaml").write_text(yaml.safe_dump(config))
    stored = json.loads((path / "summary.json").read_text())
    (path / "summary.json").write_text(json.dumps(stored | (summary or {})))
    return path


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("project", "payload", "shared"):
        sys.modules.pop(name, None)


def test_no_way_of_using_a_run_calls_what_its_config_names():
    path = shared({"model": MAKES_A_FOLDER, "trust": True})
    teacher = {"_target_": "workbench.tasks.Distillation", "teacher": "shared"}
    for use in (
        lambda: wb.train("resume=shared"),
        lambda: wb.load_run(path).model(),
        lambda: export._export(["shared"]),
        lambda: train(task=teacher),
    ):
        with pytest.raises(wb.InputError, match="would run os.makedirs as its model.*trust=true"):
            use()
    assert not Path("made").exists()


def test_the_word_of_trust_lets_each_of_them_through():
    path = shared(
        {"model": {"_target_": "copy.copy", "x": {"_target_": "tests.training.small.Net"}}}
    )
    teacher = {"_target_": "workbench.tasks.Distillation", "teacher": "shared"}
    with pytest.raises(wb.InputError, match="copy.copy"):
        wb.train("resume=shared")
    assert wb.train("resume=shared", "trust=true").status == "finished"
    assert wb.load_run(path).model(trust=True).head.out_features == 4
    assert train(task=teacher, trust=True).status == "finished"
    export._export(["shared", "--trust"])
    with pytest.raises(wb.InputError, match="copy.copy"):  # which the run has not stored
        wb.train("resume=shared", "trainer.steps=13")


@pytest.mark.parametrize(
    ("target", "allowed"),
    [
        *((name, True) for name in ("project.factory", "project.partial", "project.Net")),
        *(
            (f"torch.{name}", True)
            for name in ("nn.Linear", "optim.SGD", "abs", "nn.functional.gelu")
        ),
        ("torch.utils.data.TensorDataset", True),
        ("workbench.models.causal_lm", True),
        ("workbench.models._mlp.MLP", True),
        *((f"project.{name}", False) for name in ("os.makedirs", "makedirs", "hidden")),
        *((f"torch.{name}", False) for name in ("load", "hub.load", "from_file", "os.system")),
        *((name, False) for name in ("builtins.eval", "antigravity.x", "pip.__main__.x")),
        *((f"workbench.{name}", False) for name in ("_files.write_atomically", "train")),
        ("workbench.data._download.urllib.request.urlopen", False),
        ("hydra.utils.instantiate", False),
    ],
)
def test_what_a_stored_config_may_name(target, allowed):
    Path("project.py").write_text(OWN)
    sys.path.append(str(Path.cwd()))
    config = {"callbacks": [{"_target_": "torch.nn.Identity", "inner": {"_target_": target}}]}
    if allowed:
        trust.require_harmless(config, Path("run"))
    else:
        with pytest.raises(trust.Untrusted, match="callbacks.0.inner"):
            trust.require_harmless(config, Path("run"))
    assert "antigravity" not in sys.modules


@pytest.mark.parametrize("target", ["payload.make", "shared.payload.make"])
def test_code_that_came_with_the_run_is_not_even_imported(target):
    folders = ["shared", str(Path("shared").absolute()), str(Path("link").absolute())]
    path = shared({"model": {"_target_": target}}, {"code_folders": folders})
    (path / "payload.py").write_text("import os; os.makedirs('made')")
    Path("link").symlink_to(path)
    with pytest.raises(wb.InputError, match="payload"):
        wb.train("resume=shared")
    assert not Path("made").exists()


def test_nothing_in_it_is_resolved(monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    path = shared({"name": "${oc.env:SECRET}"})
    assert wb.train("resume=shared").config["name"] == "${oc.env:SECRET}"
    assert not any(b"hunter2" in f.read_bytes() for f in path.rglob("*") if f.is_file())


@pytest.mark.parametrize("name", ["a${b", "1e3", "no", "2:4", "\\${é}"])
def test_any_text_is_stored_as_it_is(name):
    own = wb.train(*TINY, name=name, out=Path("run"))
    assert own.config["name"] == wb.train("resume=run").config["name"] == name


def test_ones_own_factory_resumes_from_any_folder():
    Path("code").mkdir()
    Path("code/project.py").write_text(OWN)
    sys.path.append(str(Path("code").absolute()))
    whole = train(model={"_target_": "project.factory"})
    python("-m", "workbench.run", f"resume={cut_back(whole, 9, 'run')}")
    assert_same_bits(wb.load_run("run"), whole)

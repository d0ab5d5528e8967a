"""The launcher, the comparison, the playground and the sensitivity, through their controls."""

import copy
import json
import shlex
import shutil
import time
from pathlib import Path

import ipywidgets
import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import highest, mlp, pruned
from tests.processes import CHECKOUT, TINY
from tests.views.drawn import drawn

SMALL = " ".join(word for word in TINY[1:] if "steps" not in word)


def test_the_launcher_offers_what_conf_holds_and_shows_the_command_and_the_schedule():
    Path("mine/method").mkdir(parents=True)
    Path("mine/method/late.yaml").write_text("_target_: workbench.methods.ASP")
    view = wb.launcher("smoke", config_dir="mine")
    shipped = {path.stem for path in CHECKOUT.glob("conf/method/*.yaml")}
    assert set(view.groups["method"].options) == {*shipped, "late"}
    view.groups["method"].value, view.pattern.value, view.steps.value = "gmp", "unstructured", 8
    view.groups["schedule"].value = "linear"
    words = (
        "+exp=smoke method=gmp schedule=linear pattern=unstructured sparsity=0.9 trainer.steps=8"
    )
    assert view.command == f"python -m workbench.run --config-dir mine {words}"
    assert list(drawn(view).data[0].y) == pytest.approx([0.15 * min(t, 6) for t in range(9)])

    view.groups["method"].value = "bi_mask"
    assert "makes no sense" in view.message.value and view._start.disabled
    view.groups["method"].value, view.groups["data"].value = "late", "fashion_mnist"
    assert view.groups["model"].value == "mlp" and "+exp=fashion" in view.command
    assert not view.message.value and not view._start.disabled
    view.overrides.value = "sead=1"
    assert "Did you mean" in view.message.value and view._start.disabled


def test_start_runs_the_command_shown_and_stop_leaves_a_run_that_opens():
    view = wb.launcher("smoke")
    view.overrides.value, view.steps.value = SMALL, 6
    view._start.click()
    ours, theirs = view.wait(), wb.train(*shlex.split(view.command)[3:], "out=again")
    assert len({(run.path / "model.safetensors").read_bytes() for run in (ours, theirs)}) == 1
    assert "Finished" in view.message.value and view._progress.value == 6

    view.steps.value = 10**6
    view.overrides.value += " trainer.snapshot_every=5"
    view._start.click()
    while not (view._progress.value > 0 and view._live.children[0].time.max > 0):
        assert view._watcher.is_alive()
        time.sleep(0.1)
    view._stop.click()
    assert view.wait().status == "interrupted" and "Stopped" in view.message.value
    assert wb.explore(view.run).picture.value and not view._start.disabled


def test_a_run_that_is_refused_says_why():
    view = wb.launcher("smoke")
    view.overrides.value = "model.width=18"
    view._start.click()
    assert view.wait() is None and "multiple of heads" in view.message.value


def test_comparison(run):
    view, other = wb.compare("runs"), wb.load_run("runs/ste-1")
    assert view.table["runs"].to_dict() == {"dense": 1, "magnitude": 1, "ste": 2}
    assert {"method", "method.score"} <= set(view.table) and "seed" not in view.table
    view.filter.value, view.metric.value = "method=ste,rigl finished", "train/loss"
    band, mean, speed, sparsity, overlap, chance = drawn(view).data
    losses = np.array([own.metrics["train/loss"] for own in (run, other)])
    assert list(mean.y) == pytest.approx(losses.mean(0))
    assert list(band.y[:6]) == pytest.approx(losses.mean(0) + losses.std(0, ddof=1))
    accuracy = np.mean([own.summary["metrics"]["eval/accuracy"] for own in (run, other)])
    assert (sparsity.x[0], sparsity.y[0], speed.y[0]) == pytest.approx((0.5, accuracy, accuracy))
    assert speed.x[0] == pytest.approx(
        np.mean([r.metrics["speed/samples_per_s"].median() for r in (run, other)])
    )
    pairs = zip(run.masks().values(), other.masks().values(), strict=True)
    assert list(overlap.y) == pytest.approx(
        [float((a & b).sum() / (a | b).sum()) for a, b in pairs]
    )
    assert list(chance.y) == pytest.approx([1 / 3] * 4)
    view.filter.value = "nothing"
    assert "No run matches" in view.message.value and view.figure()


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("summary.json", b"{"),
        ("summary.json", b'{"format": 1}'),
        ("summary.json", b'{"format": 2}'),
        ("summary.json", None),
        ("config.yaml", b"\xff["),
        ("config.yaml", b"3"),
    ],
)
def test_one_damaged_run_breaks_nothing(run, file, content):
    (run.path / file).unlink() if content is None else (run.path / file).write_bytes(content)
    Path("runs/notes").mkdir()
    table = wb.runs("runs").set_index("run")
    assert table["status"].value_counts().to_dict() == {"finished": 3, "damaged": 1}
    assert "ste-0" in table["problem"]["ste-0"] and table["method"]["ste-1"] == "ste"
    view = wb.compare(wb.runs())
    assert view.table["runs"].sum() == 3 and "Left out" in view.message.value


def test_the_playground():
    weight = torch.randn(32, 64)
    view = wb.playground(weight, patterns=["2:4t", "unstructured"], tokens=8)
    view.sparsity.value = 0.75
    kept = [pruned(weight), weight * highest(weight.abs(), 512)]
    expected = [float(own.square().sum() / weight.square().sum()) for own in kept]
    assert view.table["kept_energy"].tolist() == pytest.approx(expected)
    assert (view.table["speed_vs_dense"] > 0).all() and len(view._corners.children) == 2
    view.patterns.value = "4:2"
    assert "Did you mean" in view.message.value


def test_sensitivity_prunes_each_layer_alone_and_gives_settings_that_sparsify_takes():
    model, x = mlp(16, 16, 16), torch.randn(32, 16)
    before, target = copy.deepcopy(model), model(x).detach()

    def loss_fn(model, batch):
        return (model(batch) - target).square().mean()

    view = wb.sensitivity(model, [x], loss_fn, ["1:4", "unstructured"], [0.1, 0.5])
    for trial in view.table.itertuples():
        alone = wb.sparsify(
            copy.deepcopy(model),
            None,
            "magnitude",
            trial.pattern,
            trial.sparsity,
            layers=trial.layer,
        )
        assert trial.loss_increase == pytest.approx(loss_fn(alone.finalize(), x).item(), rel=1e-4)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert view.settings()
    halves = view.table[view.table["sparsity"] == 0.5].sort_values("loss_increase")
    view.tolerance.value = halves["loss_increase"].mean()
    report = wb.sparsify(model, layers=view.settings()).report()
    assert [report[name].sparsity for name in halves["layer"]] == [0.5, 26 / 256]
    assert not view.settings(tolerance=-1)


def test_names_stay_text_and_every_view_is_a_figure(run):
    name = "<img src=x onerror=alert(1)>$_$"
    path = Path(shutil.move(run.path, f"runs/{name}"))
    summary = json.loads((path / "summary.json").read_text())
    summary["layers"][name], summary["error"] = {"pattern": name}, name
    (path / "summary.json").write_text(json.dumps(summary))
    with (path / "config.yaml").open("a") as file:
        file.write(f"note: '{name}'\n")
    model = nn.Sequential()
    model.add_module(name, nn.Linear(8, 8))
    launcher = wb.launcher("smoke")
    launcher.overrides.value = f"\"name='{name}'\""
    views = [
        *(wb.explore(path), wb.explore(model, colour="weight"), wb.compare("runs"), launcher),
        *(wb.playground(model, tokens=8), wb.playground(path, tokens=8)),
        wb.sensitivity(model, [torch.randn(2, 8)], lambda model, x: model(x).sum()),
        wb.sensitivity(path, sparsities=[0.5]),
    ]

    def markup(widget):
        own = (
            widget.value
            if isinstance(widget, ipywidgets.HTML)
            else str(getattr(widget, "_data", ""))
        )
        return own + "".join(map(markup, getattr(widget, "children", ())))

    shown = [*map(markup, views), wb.load_run(path)._repr_html_(), wb.runs()._repr_html_()]
    shown.append(wb.sparsify(model).report()._repr_html_())
    assert not any("<img src=x" in text for text in shown) and "&lt;img src=x" in shown[0]
    for view in views:
        view.figure().savefig("figure.pdf")
        axes = [own for own in view.figure().axes if own.get_label() != "<colorbar>"]
        assert axes and all(own.get_xlabel() and own.get_ylabel() for own in axes)

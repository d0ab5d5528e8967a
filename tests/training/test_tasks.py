"""Objectives and callbacks of one's own, the shipped ones, and starting from another run."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import workbench as wb
from tests.processes import TINY
from tests.training import small
from tests.training.small import (
    Net,
    Points,
    assert_same_bits,
    cut_back,
    launch,
    resume,
    train,
    weights,
)

EXACTLY = {"atol": 0, "rtol": 0}


def hinge(model, batch, margin):
    return functional.multi_margin_loss(model(batch[0]), batch[1], margin=margin)


def test_a_function_by_target_is_a_task():
    run = train(task={"_target_": "tests.training.test_tasks.hinge", "margin": 2.0})
    expected = hinge(run.model(), (Points.inputs, Points.targets), 2.0).item()
    assert run.summary["metrics"]["test/loss"] == pytest.approx(expected)
    assert expected < run.history[0]["train/loss"]


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 1)

    def forward(self, left, right):
        return SimpleNamespace(logits=self.mix(left - right))


def test_regression_on_named_inputs_and_wrapped_outputs(capsys):
    items = [({"left": x, "right": -x}, 3 * x[0] - x[5]) for x in torch.randn(200, 8)]
    words = "task=regression", "pattern=2:4", "optimizer.lr=0.1", "trainer.steps=150"
    quick = "trainer.log_every=null", "trainer.batch_size=16", "trainer.accumulate=2"
    run = wb.train(*TINY, *words, *quick, model=(model := Pair()), data=items)
    torch.testing.assert_close(
        model.mix.weight[0], torch.tensor([1.5, 0, 0, 0, 0, -0.5, 0, 0]), atol=0.05, rtol=0
    )
    assert run.summary["metrics"]["test/mae"] < 0.1 and "mae" in capsys.readouterr().out


def test_regression_does_not_broadcast():
    data = TensorDataset(torch.randn(40, 8), torch.randn(40))
    with pytest.raises(wb.InputError, match=r"outputs have shape \(2, 4\), and the targets \(2,\)"):
        launch(small.config(), data=data, task=wb.tasks.Regression())


@pytest.mark.parametrize("own_teacher", [False, True])
def test_distillation_by_its_formula(own_teacher):
    dense = train("dense", out="dense")
    task = {"_target_": "workbench.tasks.Distillation", "alpha": 0.75, "temperature": 3.0}
    run = train(
        "magnitude", init_from="dense", task=task | {"teacher": None if own_teacher else "dense"}
    )
    teacher, student = dense.model(), dense.model()
    wb.sparsify(student, exclude="head")
    inputs, targets = Points().training_batch(0, 8, 0)
    theirs, ours = ((model(inputs).detach() / 3).softmax(1) for model in (teacher, student))
    soft = 9 * (theirs * (theirs / ours).log()).sum(1).mean()
    hard = functional.cross_entropy(student(inputs), targets).detach()
    assert run.history[0]["train/loss"] == pytest.approx(float(hard + 3 * soft) / 4, rel=1e-5)
    plain = functional.cross_entropy(run.model()(Points.inputs), Points.targets).item()
    assert run.summary["metrics"]["eval/loss"] == pytest.approx(plain)
    if own_teacher:  # which the checkpoint holds
        dense.path.rename("gone")
    assert_same_bits(resume(cut_back(run, 9, "cut")), run)


class Counter(wb.callbacks.Callback):
    def __init__(self):
        self.steps, self.saved = [], []

    def on_step(self, event):
        self.steps.append(event.step)

    def on_evaluation(self, event):
        event.metrics["eval/steps_seen"] = torch.tensor(len(self.steps))

    def on_checkpoint(self, event):
        self.saved.append(torch.load(event.path, weights_only=True)["step"])

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_callbacks_see_each_event_add_metrics_and_resume():
    run = train(callbacks=[counter := Counter()])
    assert counter.steps == [*range(1, 13)] and counter.saved == [3, 6, 9, 12]
    assert [row["eval/steps_seen"] for row in run.history if "eval/loss" in row] == [6, 12]
    with pytest.raises(wb.InputError, match="the callback Counter: give it again"):
        resume(cut_back(run, 9, "cut"))
    assert_same_bits(resume("cut", callbacks=[Counter()]), run)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"callbacks": [SimpleNamespace(on_eval=print)]}, "Did you mean 'on_evaluation'"),
        ({"callbacks": [Counter]}, "an instance"),
        ({"callbacks": [3]}, "not a function"),
        ({"task": wb.tasks.Task()}, "overrides `measure`"),
        ({"task": lambda model, batch: model(batch[0])}, "a tensor of one value"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(wb.InputError, match=message):
        launch(small.config(), **given)


def test_with_no_steps_a_run_prunes_and_evaluates_before_and_after(capsys):
    dense = train("dense", out="dense")
    run = train("magnitude", init_from="dense", trainer__steps=0, trainer__eval_before=True)
    (row,), model, shown = run.history, dense.model(), capsys.readouterr().out
    wb.sparsify(model, exclude="head")
    pruned = functional.cross_entropy(model(Points.inputs), Points.targets).item()
    assert (run.status, row["step"], run.mask_steps) == ("finished", 0, [0])
    assert row["dense/loss"] == dense.summary["metrics"]["eval/loss"]
    assert row["pruned/loss"] == row["eval/loss"] == pytest.approx(pruned)
    assert f"{row['dense/loss']:.4f} dense, {pruned:.4f} just pruned" in shown
    torch.testing.assert_close(weights(run), model.state_dict(), **EXACTLY)
    longer = wb.train(f"resume={run.path}", "trainer.steps=12")
    at_once = train("magnitude", init_from="dense")
    torch.testing.assert_close(weights(longer), weights(at_once), **EXACTLY)


def test_starting_from_another_runs_weights_its_masks_or_both():
    source = train("set", out="a@b", pattern="unstructured", sparsity=0.75)
    earlier = torch.load(source.path / "checkpoints/step-00000009.pt", weights_only=True)
    start = {"trainer__steps": 0, "pattern": "unstructured", "seed": 5}
    taken = train("dense", init_from="a@b@9", **start, sparsity=0.5)
    torch.testing.assert_close(weights(taken), earlier["model"], **EXACTLY)
    both = train("static", init_from="a@b", init_with="both", **start)
    torch.testing.assert_close(weights(both), weights(source), **EXACTLY)

    ticket = train("magnitude", init_from="a@b@6", init_with="masks", **start)
    torch.manual_seed(5)
    fresh = Net().state_dict()
    expected = fresh | {name: fresh[name] * mask for name, mask in source.masks(6).items()}
    torch.testing.assert_close(weights(ticket), expected, **EXACTLY)

    for changes, message in (
        ({"init_from": "a@b@4"}, r"init_from: .* no checkpoint of step 4, only of \[9, 12\]"),
        ({"init_from": "a@b", "model__outputs": 5}, "differ in head.bias"),
        ({"init_from": "a@b", "init_with": "masks"}, "does not obey pattern '2:4'"),
        ({"init_from": str(taken.path), "init_with": "masks"}, "was dense"),
    ):
        with pytest.raises(wb.InputError, match=message):
            train(**changes)
    run = train("rigl", init_from="a@b", init_with="both", pattern="unstructured")
    source.path.rename("gone")
    assert_same_bits(resume(cut_back(run, 9, "cut")), run)

"""A user's own method, score, pattern and schedule: in Python, and by `_target_`."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import greedy_mask, mlp, train
from tests.processes import TINY

HERE = "tests.sparsity.methods.test_ones_own"


@dataclass
class Salience(wb.methods.Method):
    memory: float = 0.5

    def observe(self, layer):
        layer.state["seen"] = self.memory * layer.state.get("seen", 0) + layer.grad.abs()

    def scores(self, layer):
        return layer.state.get("seen", layer.weight.abs())


def rotating(layer, stride=1):
    layer.state["calls"] = layer.state.get("calls", -1) + 1
    columns = (torch.arange(layer.weight.shape[-1]) - stride * layer.state["calls"]) % 4
    return (columns < 2).expand_as(layer.weight)


def smallest(weight):
    return -weight.abs()


def leading_columns(scores, sparsity):
    return (torch.arange(scores.shape[-1]) >= sparsity * scores.shape[-1]).expand_as(scores)


def late(step, total_steps, at=0.5):
    return step >= at * total_steps


@pytest.mark.parametrize("straight_through", [False, True])
def test_a_class_sees_the_true_dense_gradient_and_its_state_is_checkpointed(straight_through):
    def setup():
        model, method = nn.Linear(8, 8), Salience()
        method.straight_through = straight_through
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
        return model, optimizer, wb.sparsify(model, optimizer, method, backend="cpu")

    (model, optimizer, sparsifier), scaler, seen = setup(), torch.amp.GradScaler("cpu"), 0
    for grad in torch.randn(4, 8, 8):
        optimizer.zero_grad()
        scaler.scale((model(torch.eye(8)) * grad.T).sum()).backward()
        scaler.step(optimizer), scaler.update()
        seen = 0.5 * seen + grad.abs()
        assert torch.equal(sparsifier.masks()["weight"], greedy_mask(seen))
        torch.save(sparsifier.state_dict(), "state.pt")
        _, optimizer, sparsifier = (model := (fresh := setup())[0]), *fresh[1:]
        sparsifier.load_state_dict(state := torch.load("state.pt", weights_only=True))
    assert state["method"] == "Salience"
    torch.testing.assert_close(state["layers"]["weight"]["method"]["seen"], seen)


def test_a_function_is_called_at_each_refresh():
    model = nn.Conv1d(4, 2, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sparsifier = wb.sparsify(model, optimizer, rotating, schedule={"refresh_every": 2})
    train(model, optimizer, 5, torch.randn(2, 4, 5))
    assert sparsifier.masks()["weight"].sum((0, 2)).tolist() == [0, 0, 6, 6]
    assert not model.weight[:, :2].any()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda layer: layer.mask, "for 0.weight does not obey pattern '2:4'"),
        (lambda layer: None, "must return a mask for 0.weight"),
        (lambda layer: layer.mask[0], r"of shape \(8, 8\)"),
        (lambda layer: layer.choose(3), "score of 0.weight"),
    ],
)
def test_a_bad_mask_is_refused(method, message):
    model = mlp(8, 8)
    with pytest.raises(wb.InputError, match=message):
        wb.sparsify(model, method=method)
    assert model[0].weight.all()


def test_a_failure_in_training_leaves_the_effective_weights_in_place():
    class Fragile(wb.methods.STE):
        def update(self, layer):
            return super().update(layer) if layer.first else 1 / 0

    model = nn.Linear(8, 8)
    wb.sparsify(model, optimizer := torch.optim.SGD(model.parameters()), Fragile())
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert wb.check_mask(model.weight)


def test_state_that_would_not_load_again_is_refused():
    def forgetful(layer):
        layer.state["seen"] = [{1}]
        return rotating(layer)

    with pytest.raises(wb.InputError, match="state for weight, key 'seen', holds a set"):
        wb.sparsify(nn.Linear(8, 8), method=forgetful).state_dict()


def test_a_pattern_of_ones_own_composes_with_a_ramp_and_is_verified():
    class Diagonal:
        sparsity = 0.875

        def objection(self, outputs, reduction):
            return None

        def choose(self, scores):
            return torch.eye(8, dtype=torch.bool)

        def holds(self, mask):
            return not (mask & ~self.choose(mask)).any()

    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters())
    wb.sparsify(model, optimizer, "gmp", Diagonal(), total_steps=4)
    train(model, optimizer, 4, torch.randn(4, 8))
    assert torch.equal(model.weight != 0, torch.eye(8) > 0)
    Diagonal.holds = lambda self, mask: False
    with pytest.raises(wb.InputError, match="does not obey"):
        wb.sparsify(model, pattern=Diagonal())


def first_row(run, step=None):
    return run.masks(step)["blocks.0.mlp.up.weight"][0, :4].tolist()


def test_each_part_by_its_target():
    run = wb.train(*TINY, "method=dense", f"method._target_={HERE}.Salience", "+method.memory=0.9")
    assert run.summary["metrics"]["mask/first_overlap"] < 0.5
    words = "method=dense", f"method._target_={HERE}.rotating", "+method.stride=3", "pattern=2:4"
    assert first_row(wb.train(*TINY, *words)) == [False, False, True, True]

    plain = wb.train(*TINY, "method=magnitude", "pattern=2:4")
    run = wb.train(
        *TINY, "method=magnitude", "pattern=2:4", f"method.score={{_target_:{HERE}.smallest}}"
    )
    assert first_row(run) == [not kept for kept in first_row(plain)]

    words = f"pattern={{_target_:{HERE}.leading_columns}}", f"+schedule._target_={HERE}.late"
    run = wb.train(*TINY, *words, "sparsity=0.125", "+schedule.at=0.8", "trainer.snapshot_every=1")
    assert [first_row(run, step) for step in (4, 5)] == [[True] * 4, [False, False, True, True]]
    assert run.summary["layers"]["blocks.0.mlp.up.weight"]["pattern"] == "leading_columns"


@pytest.mark.parametrize("method", [Salience(0.9), rotating, wb.methods.RigL(grow=smallest)])
def test_a_method_from_python_is_stored_so_that_the_run_repeats(method):
    run = wb.train(*TINY, "pattern=2:4", method=method)
    again = wb.train("--config-path", str(run.path), "out=again")
    assert len({(r.path / "model.safetensors").read_bytes() for r in (run, again)}) == 1

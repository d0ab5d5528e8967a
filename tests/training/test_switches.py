"""The loop's switches, each with a straight-through and a dynamic method."""

import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.training import small
from tests.training.small import Net, Points, assert_same_bits, launch, train, weights

SGD = {"_target_": "torch.optim.SGD", "lr": 0.2, "momentum": 0.9}
METHODS = {
    "sr_ste": {"method": wb.methods.SRSTE(0.1), "pattern": "2:4t"},
    "rigl": {"method": wb.methods.RigL(), "pattern": "unstructured", "sparsity": 0.6},
}


@pytest.fixture(params=METHODS)
def options(request):
    constant = {"_target_": "workbench.lr_schedules.Constant"}
    return {**METHODS[request.param], "optimizer": SGD, "lr_schedule": constant}


def by_hand(options, clip_norm=None, dtype=None):
    """The same run, as a plain loop."""
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    own = {key: options.get(key) for key in ("method", "pattern", "sparsity")}
    sparsifier = wb.sparsify(model, optimizer, **own, total_steps=12, exclude="head", backend="cpu")
    first, scaler = sparsifier.masks(), torch.GradScaler("cpu", enabled=dtype == torch.float16)
    clipped = 0
    for step in range(12):
        inputs, targets = Points().training_batch(step, 8, 0)
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = nn.functional.cross_entropy(model(inputs), targets)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if clip_norm:
            clipped += nn.utils.clip_grad_norm_(model.parameters(), clip_norm) > clip_norm
        scaler.step(optimizer)
        scaler.update()
    assert clipped > 3 or not clip_norm
    assert any((first[name] != mask).any() for name, mask in sparsifier.masks().items())
    return copy.deepcopy(sparsifier.finalize().state_dict())


def test_accumulation_in_uneven_pieces_is_the_whole_batch(options):
    run = train(**options, trainer__accumulate=3)
    torch.testing.assert_close(weights(run), by_hand(options))
    losses = [[row["train/loss"] for row in own.history] for own in (run, train(**options))]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_clipping_is_of_the_accumulated_gradient(options):
    run = train(**options, trainer__clip_norm=0.35, trainer__accumulate=2)
    torch.testing.assert_close(weights(run), by_hand(options, clip_norm=0.35))


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision(options, name, dtype):
    run = train(**options, trainer__precision=name)
    torch.testing.assert_close(weights(run), by_hand(options, dtype=dtype), atol=0, rtol=0)


def test_activation_checkpointing_runs_a_block_twice_and_changes_no_bit(options):
    runs, calls = [], []
    for recomputes in (False, True):
        torch.manual_seed(0)
        model = Net(noisy=True)
        model.body[0][0].register_forward_pre_hook(lambda own, _: calls.append(own.training))
        config = small.config(**options, trainer__activation_checkpointing=recomputes)
        runs.append(launch(config, model))
    assert sum(calls) == 12 + 24 and not any("forward" in vars(own) for own in model.modules())
    assert_same_bits(*runs)


def test_compilation(options):
    compiled = []

    def task(model, batch):
        loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
        return {"loss": loss, "compiled": torch.tensor(float(torch.compiler.is_compiling()))}

    switches = {"trainer__compile": "aot_eager", "trainer__activation_checkpointing": True}
    config = small.config(**options, **switches, trainer__accumulate=2)
    run = launch(
        config, task=task, callbacks=lambda e: compiled.append(e.metrics["train/compiled"])
    )
    assert compiled == [1] * 12
    torch.testing.assert_close(weights(run), by_hand(options))


def test_a_ramp_meets_its_target_under_accumulation():
    model = nn.Sequential(nn.Linear(8, 10), nn.Linear(10, 10))
    options = {"pattern": "unstructured", "sparsity": 0.45, "layers": ["1"]}
    config = small.config("gmp", **options, schedule__refresh_every=4, trainer__accumulate=3)
    launch(config, model)
    assert (model[1].weight == 0).sum() == 45


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"trainer__accumulate": 9}, "8 are too few for 9 passes"),
        ({"trainer__compile": "inductr"}, "Did you mean 'inductor'"),
        ({"trainer__parallel": "fsdp2"}, "Did you mean 'fsdp'"),
        ({"trainer__steps": 0, "schedule__warmup": 3}, "trainer.steps=0: the schedule never"),
        ({"init_with": "masks"}, "needs a run"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(wb.InputError, match=message):
        train(**changes)

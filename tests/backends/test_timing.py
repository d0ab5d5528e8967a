"""`auto` on a CPU. Times are dictated: nothing here measures speed."""

import copy
import json

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import train
from workbench import backends
from workbench.backends import timings

X = torch.ones(256, 128)


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Each timing runs both sides once, and is said to find `clock.gain`."""

    class Clock:
        gain, timings = 2.0, 0

        def forget(self):
            """As in a new process."""
            fresh = timings.Timings(tmp_path / "library.so")
            monkeypatch.setattr(backends.load_cpu(), "timings", fresh)

    def measure(stock, ours):
        stock(), ours()
        own.timings += 1
        return own.gain

    own = Clock()
    own.forget()
    monkeypatch.setattr(timings, "measure", measure)
    return own


def sparse(*arguments, **options):
    layer = nn.Linear(128, 256)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-4)
    return layer, optimizer, wb.sparsify(layer, optimizer, *arguments, **options)


def placed(sparsifier):
    record = sparsifier.report()["weight"]
    return record.backend, record.note


@pytest.mark.parametrize(("gain", "backend"), [(1.5, "cpu"), (1.01, "masked"), (0.5, "masked")])
def test_it_takes_the_faster_and_says_so(clock, products, gain, backend):
    layer, _, sparsifier = sparse()
    assert placed(sparsifier) == ("cpu", "timed against dense at first use")
    clock.gain = gain
    layer(X)
    products.clear()
    layer(X), layer(X[:250])
    assert (clock.timings, len(products)) == (1, 2 * (backend == "cpu"))
    assert placed(sparsifier) == (backend, f"timed against dense at 256 tokens, cpu {gain:.2f}x")


def test_each_kind_of_call_has_its_own_choice(clock, products):
    layer, _, sparsifier = sparse()
    layer(X)
    clock.gain = 0.5
    with torch.no_grad():
        layer(X), layer(X.repeat(4, 1))
    layer(X[:4])  # too small to be worth timing
    products.clear()
    layer(X), layer(X[:4])
    assert (clock.timings, products) == (3, [(256, 128)])
    assert placed(sparsifier)[0] == "cpu"


def test_a_result_is_remembered_on_disk_unless_it_is_damaged(clock, tmp_path):
    sparse()[0](X)
    clock.forget()
    clock.gain = 0.5
    layer, _, sparsifier = sparse()
    layer(X)
    assert clock.timings == 1 and placed(sparsifier)[0] == "cpu"
    (file,) = tmp_path.glob("library.timings/*.json")
    assert json.loads(file.read_text())["format"] == 1
    file.write_text("{")
    clock.forget()
    sparse()[0](X)
    assert clock.timings == 2


def test_it_decides_again_as_the_sparsity_rises(clock):
    schedule = wb.schedules.Cubic(refresh_every=1)
    options = {"sparsity": 0.95, "schedule": schedule, "total_steps": 40}
    layer, optimizer, sparsifier = sparse("gmp", "unstructured", **options)
    seen = []
    for _ in range(40):
        clock.gain = 0.5 if sparsifier.report()["weight"].sparsity < 0.7 else 2.0
        train(layer, optimizer, 1, X)
        seen.append(placed(sparsifier)[0])
    assert "masked" in seen and seen[-1] == "cpu" and 3 <= clock.timings <= 10


def test_a_resumed_run_keeps_its_choices(clock, products, tmp_path):
    layer, optimizer, sparsifier = sparse("sr_ste", "2:4t")
    train(layer, optimizer, 2, X)
    torch.save([layer.state_dict(), sparsifier.state_dict()], "state.pt")
    next(tmp_path.glob("library.timings/*.json")).unlink()  # another machine, where dense is faster
    clock.forget()
    clock.gain = 0.5
    layer, optimizer, sparsifier = sparse("sr_ste", "2:4t")
    for part, state in zip(
        (layer, sparsifier), torch.load("state.pt", weights_only=True), strict=True
    ):
        part.load_state_dict(state)
    products.clear()
    train(layer, optimizer, 2, X)
    assert (clock.timings, len(products), placed(sparsifier)[0]) == (1, 2, "cpu")


@pytest.mark.parametrize("cls", [nn.Conv2d, nn.ConvTranspose2d])
def test_timing_leaves_no_trace_and_keeps_to_one_slice(clock, cls):
    layer, x = cls(32, 32, 3, padding=1, groups=2), torch.randn(8, 32, 12, 12, requires_grad=True)
    serialization = {"mode": "input_channels", "factor": 16}
    twin, state = copy.deepcopy(layer), torch.get_rng_state()
    sparsifier = wb.sparsify(layer, serialization=serialization)
    wb.sparsify(twin, serialization=serialization, backend="cpu")
    assert torch.equal(layer(x), twin(x)) and torch.equal(torch.get_rng_state(), state)
    assert (clock.timings, placed(sparsifier)[0], layer.weight.grad) == (1, "cpu", None)


def test_what_cannot_gain_is_never_timed(clock):
    model = nn.ModuleDict(
        {
            "depthwise": nn.Conv2d(64, 64, 3, groups=64),
            "narrow": nn.Conv2d(8, 64, 3),
            "head": nn.Linear(512, 10),
            "dense": nn.Linear(128, 256),
        }
    )
    settings = {"*": None, "dense": 0.05}
    sparsifier = wb.sparsify(model, pattern="unstructured", sparsity=0.8, layers=settings)
    model["depthwise"](torch.ones(8, 64, 40, 40)), model["narrow"](torch.ones(8, 8, 40, 40))
    model["head"](torch.ones(2048, 512)), model["dense"](X)
    assert clock.timings == 0
    assert [
        (r.backend, r.note.removeprefix("dense is faster ")) for r in sparsifier.report().values()
    ] == [
        ("masked", "for a depthwise convolution"),
        ("masked", "below 16 channels"),
        ("masked", "below 32 features"),
        ("masked", "at this sparsity"),
    ]


def test_a_gain_is_the_ratio_of_the_best_times(monkeypatch):
    monkeypatch.setattr(timings, "interleave", lambda *_: [[0.9, 0.3], [0.0999, 0.5]])
    assert timings.measure(None, None) == 3
    heats = iter([[[1.0], [0.9999]], [[1.5], [0.4999]]])  # the first is too close to call
    monkeypatch.setattr(timings, "interleave", lambda *_: next(heats))
    assert timings.measure(None, None) == 2

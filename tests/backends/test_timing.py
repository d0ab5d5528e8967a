"""`auto` on a CPU. Times are dictated: nothing here measures speed."""

import copy
import json
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import train
from workbench import backends
from workbench.backends import timings
from workbench.nn.dispatch import prepare

X = torch.ones(256, 128)


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Each timing runs both sides once, and is said to find `clock.gain`."""

    class Clock:
        gain, noisy, timings = 2.0, False, 0

        def forget(self):
            """As in a new process."""
            fresh = timings.Timings(tmp_path / "library.so")
            monkeypatch.setattr(backends.load_cpu(), "timings", fresh)

    def measure(stock, ours):
        stock(), ours()
        own.timings += 1
        return timings.Race(own.gain, own.noisy)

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
    assert json.loads(file.read_text())["format"] == 2
    file.write_text("{")
    clock.forget()
    sparse()[0](X)
    assert clock.timings == 2


def test_a_noisy_race_holds_only_until_a_quiet_one(clock):
    def in_a_new_process(gain, noisy):
        clock.forget()
        clock.gain, clock.noisy = gain, noisy
        layer, _, sparsifier = sparse()
        layer(X)
        return placed(sparsifier)[0], placed(sparsifier)[1].partition("cpu ")[2], clock.timings

    assert in_a_new_process(0.5, True) == ("masked", "0.50x on a busy machine", 1)
    assert in_a_new_process(3.0, True) == ("masked", "0.50x on a busy machine", 2)
    assert in_a_new_process(2.0, False) == ("cpu", "2.00x", 3)
    assert in_a_new_process(0.5, True) == ("cpu", "2.00x", 3)


def test_a_process_that_lives_long_times_a_noisy_race_again(clock, monkeypatch):
    clock.noisy = True
    sparse()[0](X), sparse()[0](X)
    assert clock.timings == 1
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 60)
    monkeypatch.setattr(timings, "time", later)
    sparse()[0](X)
    assert clock.timings == 2


@pytest.mark.parametrize(("gain", "blamed"), [(0.5, True), (2.0, False)])
def test_it_says_when_it_has_lost_to_matrix_units(clock, monkeypatch, gain, blamed):
    monkeypatch.setattr(prepare, "has_matrix_units", lambda dtype: dtype == torch.bfloat16)
    layer, _, sparsifier = sparse()
    clock.gain = gain
    with torch.autocast("cpu"):
        layer(X).sum().backward()
    assert placed(sparsifier)[1].endswith("matrix units (AMX)") == blamed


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


def race(monkeypatch, *heats, share=1.0):
    """Each heat is the two sides' times, and this thread has `share` of its core."""
    heats, now = list(heats), [0]

    def interleave(*_):
        now[0] += 1
        return heats.pop(0)

    clocks = SimpleNamespace(perf_counter=lambda: now[0], thread_time=lambda: share * now[0])
    monkeypatch.setattr(timings, "interleave", interleave)
    monkeypatch.setattr(timings, "time", clocks)
    result = timings.measure(None, None)
    assert not heats
    return result


def test_a_gain_is_the_ratio_of_the_best_times(monkeypatch):
    assert race(monkeypatch, [[0.33, 0.3], [0.0999, 0.11]]) == (3, False)
    close = [[1.0], [0.9999]]
    assert race(monkeypatch, close, [[1.5], [0.4999]]) == (2, False)


def test_a_race_goes_on_while_it_is_noisy(monkeypatch):
    even, uneven = [[0.3], [0.0999]], [[0.3, 0.3, 0.3], [0.5999, 0.9, 0.9]]
    assert race(monkeypatch, uneven, even) == (3, False)
    assert race(monkeypatch, uneven, uneven, uneven) == (0.5, True)
    assert race(monkeypatch, even, even, even, share=0.5) == (3, True)


def test_a_thread_that_waits_makes_a_race_noisy():
    assert timings.measure(lambda: time.sleep(0.002), lambda: time.sleep(0.002)).noisy

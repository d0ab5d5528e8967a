"""`trainer.precision=auto`, and the dense set-ups that a run races. Times are dictated."""

import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.processes import python
from tests.training import small
from workbench.backends import dense, onednn
from workbench.training.metrics.rivals import speed_limit
from workbench.training.runtime.hardware import Hardware


@pytest.fixture
def bf16_gains(monkeypatch):
    """As on a processor where a dense product in bf16 is this many times as fast."""
    return lambda gain: monkeypatch.setattr(dense, "bf16_gain", lambda: gain)


@pytest.fixture
def dense_takes(monkeypatch):
    """Each dense step runs, and is said to take this many times as long as ours."""

    def dictate(mkl, on_onednn, bf16=None):
        def interleave(_, works, *__):
            for work in works:
                work()
            trainer = works[0].func.__self__
            moved = "forward" in vars(trainer.model.head)
            fp32 = trainer.hardware.precision == "fp32"
            return [[on_onednn if moved else mkl if fp32 else bf16], [1.0]]

        monkeypatch.setattr(Hardware, "interleave", interleave)

    return dictate


def shown(capsys):
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("method", ["dense", "sr_ste"])
@pytest.mark.parametrize(("gain", "precision"), [(None, "fp32"), (1.1, "fp32"), (1.9, "bf16")])
def test_auto_takes_bf16_where_it_is_faster_and_says_so(
    bf16_gains, capsys, method, gain, precision
):
    bf16_gains(gain)
    run = small.train(method)
    assert run.summary["environment"]["precision"] == precision
    assert ("auto takes bf16" in capsys.readouterr().err) == (precision == "bf16")
    small.assert_same_bits(run, small.train(method, trainer__precision=precision))


@pytest.mark.parametrize(("first", "later", "kept"), [(None, 2, "fp32"), (2, None, "bf16")])
def test_a_resumed_run_keeps_its_precision(bf16_gains, capsys, first, later, kept):
    bf16_gains(first)
    whole = small.train(trainer__checkpoint_every=6)
    bf16_gains(later)
    resumed = small.resume(small.cut_back(whole, 6, "cut"))
    small.assert_same_bits(resumed, whole)
    assert resumed.summary["environment"]["precision"] == kept
    assert f"auto keeps {kept}" in capsys.readouterr().err


def test_bf16_is_timed_only_where_the_processor_has_it(monkeypatch):
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA")
    script = "from workbench.backends import dense; print(dense.bf16_gain() is not None)"
    has = any(torch.cpu.get_capabilities().get(f"{own}bf16") for own in ("", "avx512_", "amx_"))
    assert python("-c", script).stdout.split() == [str(has)]


def test_instructions_that_torch_does_not_use_gain_nothing(monkeypatch):
    monkeypatch.setattr(dense, "has_fast_dense_product", lambda _: True)
    monkeypatch.setattr(dense, "interleave", lambda works, _: [[w().itemsize ** -1] for w in works])
    assert dense.bf16_gain.__wrapped__() == 0.5


@pytest.mark.parametrize(("mkl", "other", "best"), [(1.4, 1.2, "oneDNN"), (1.2, 1.4, "MKL")])
def test_the_fastest_dense_counts(bf16_gains, dense_takes, capsys, mkl, other, best):
    bf16_gains(2), dense_takes(mkl, other, bf16=0.7)
    run = small.train(trainer__compare_dense=True, trainer__precision="fp32")
    metrics, text = run.summary["metrics"], shown(capsys)
    assert (metrics["speed/vs_dense"], metrics["speed/vs_dense_bf16"]) == (1.2, 0.7)
    assert f"vs dense 1.20x the dense model's speed on {best}, 1.40x on" in text
    assert "vs dense bf16 0.70x" in text and "trainer.precision=bf16 may be faster" in text
    assert "weak baseline" not in text
    torch.testing.assert_close(
        small.weights(run), small.weights(small.train(trainer__precision="fp32")), atol=0, rtol=0
    )


def test_a_run_in_bf16_is_timed_against_fp32_too(dense_takes):
    dense_takes(0.9, 0.8, bf16=1.3)
    metrics = small.train(trainer__compare_dense=True, trainer__precision="bf16").summary["metrics"]
    assert (metrics["speed/vs_dense"], metrics["speed/vs_dense_fp32"]) == (1.3, 0.8)


@pytest.mark.parametrize(
    ("method", "gain", "limit", "weak"),
    [
        ("sr_ste", 1.6, 1.5, True),
        ("magnitude", 1.6, 2, False),
        ("magnitude", 2.24, 2, True),
        ("dense", 1.1, None, False),
    ],
)
def test_a_gain_above_the_limit_is_flagged(dense_takes, capsys, method, gain, limit, weak):
    dense_takes(gain, gain)
    race = small.train(method, trainer__compare_dense=True).summary["dense_comparison"]
    assert (race["limit"], race["weak_baseline"]) == (limit, weak)
    assert ("weak baseline" in shown(capsys)) == weak


def test_a_rival_that_fails_costs_a_warning_and_not_the_run(monkeypatch):
    monkeypatch.setattr(onednn, "product", lambda *_: 1 / 0)
    with pytest.warns(wb.WorkbenchWarning, match="fp32 on oneDNN could not be timed: division"):
        run = small.train(trainer__compare_dense=True)
    assert [rival["library"] for rival in run.summary["dense_comparison"]["rivals"]] == ["MKL"]


@pytest.mark.parametrize("shape", [(9,), (7, 9), (2, 7, 9)])
def test_onednn_computes_what_stock_torch_does(shape):
    stock = nn.Sequential(nn.Linear(9, 5), nn.ReLU(inplace=True), nn.Linear(5, 3, bias=False))
    moved, x = copy.deepcopy(stock), torch.randn(shape, requires_grad=True)
    assert onednn.move_to_onednn(moved) == 2

    def results(model):
        y = model(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])

    torch.testing.assert_close(results(moved), results(stock))


def test_the_limits():
    assert (speed_limit(0.5), speed_limit(0.5, True), speed_limit(0.25)) == (2, 1.5, 4)

import math
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import workbench as wb
from tests.data.idx_files import write_fashion
from tests.processes import TINY
from workbench.data import PythonSource
from workbench.lr_schedules import Cosine
from workbench.models import GPT
from workbench.sparsity.methods import BY_NAME


def weights(run):
    return (run.path / "model.safetensors").read_bytes()


def test_smoke_learns_on_the_kernel_and_says_what_it_did(products, capsys):
    run = wb.train("+exp=smoke", "backend=cpu", "wandb.mode=disabled")
    metrics, shown = run.summary["metrics"], capsys.readouterr()
    assert run.history[0]["train/loss"] > 5 > 4 > metrics["eval/loss"]
    assert len(products) >= 20 * 4 * 2
    assert metrics["eval/perplexity"] == pytest.approx(math.exp(metrics["eval/loss"]))
    assert metrics["speed/tokens_per_s"] == pytest.approx(32 * 32e3 / metrics["speed/step_ms"])
    assert "20/20" in shown.err
    for text in (
        f"{metrics['test/accuracy']:.2%} test",
        f"{metrics['speed/vs_dense']:.2f}x",
        "tokens/s",
        "blocks.0.mlp.up.weight 2:4t cpu",
        "head.weight dense torch",
        str(run.path),
    ):
        assert text in " ".join(shown.out.split())


@pytest.mark.parametrize("backend", ["cpu", "masked"])
def test_the_same_seed_gives_the_same_bits(backend):
    first, again, other = (wb.train(*TINY, f"backend={backend}", f"seed={s}") for s in (1, 1, 2))
    assert weights(first) == weights(again) != weights(other)


@pytest.mark.parametrize("method", ["sr_ste", "rigl", "acdc"])
def test_watching_a_run_does_not_change_it(method):
    quiet = wb.train(*TINY, f"method={method}", "trainer.log_every=null", "trainer.eval_every=null")
    often = [f"trainer.{what}_every=1" for what in ("log", "eval", "snapshot", "checkpoint")]
    assert weights(quiet) == weights(wb.train(*TINY, f"method={method}", *often))
    assert [row["step"] for row in quiet.history] == [1, 6]


def test_the_back_end_does_not_change_the_experiment():
    cpu, masked = (wb.train(*TINY, f"backend={name}").history for name in ("cpu", "masked"))
    for key in ("train/loss", "mask/flip_rate"):
        assert [row[key] for row in cpu] == pytest.approx([row[key] for row in masked], rel=1e-5)


def test_the_logged_test_metrics_are_those_of_the_saved_weights():
    run = wb.train(*TINY, "data.eval_windows=7")
    model = GPT(256, context=8, width=16, depth=1)
    model.load_state_dict(safetensors.torch.load(weights(run)))
    inputs, targets = next(PythonSource(8, 7).batches("test", 7))
    logits, metrics = model(inputs).detach().mT, run.summary["metrics"]
    assert metrics["test/loss"] == pytest.approx(nn.functional.cross_entropy(logits, targets))
    assert metrics["test/accuracy"] == pytest.approx((logits.argmax(1) == targets).float().mean())
    assert ["test/loss" in row for row in run.history] == [False, False, False, True]


@pytest.mark.parametrize("method", ["dense", "magnitude", "ste", "sr_ste"])
@pytest.mark.parametrize("pattern", ["2:4", "2:4t"])
def test_every_method_learns_to_classify(method, pattern):
    run = wb.train(
        "+exp=fashion_2to4",
        f"data.root='{write_fashion('data')}'",
        f"method={method}",
        f"pattern={pattern}",
        "model.hidden=[32]",
        "optimizer.lr=0.01",
        "trainer.steps=40",
        "trainer.batch_size=32",
        "trainer.compare_dense=false",
        "wandb.mode=disabled",
    )
    assert run.summary["metrics"]["test/accuracy"] == 1
    weight = safetensors.torch.load(weights(run))["hidden.0.weight"]
    assert wb.check_mask(weight, pattern) == (method != "dense")


@pytest.mark.parametrize("method", [name for name in BY_NAME if name not in ("dense", "str")])
def test_every_method_trains_the_gpt_from_a_config(method):
    words = ["pattern=2:4"]
    if method == "srigl":  # with no neuron removed, the fan-in divides the budget
        words = ["pattern=fan_in", "sparsity=0.5", "method.min_salient=0"]
    words += ["method.rounds=3"] * (method == "synflow")
    run = wb.train(*TINY, f"method={method}", "trainer.steps=20", "optimizer.lr=0.02", *words)
    metrics, saved = run.summary["metrics"], safetensors.torch.load(weights(run))
    assert metrics["eval/loss"] < run.history[0]["train/loss"] - 0.4
    assert metrics["mask/sparsity"] == pytest.approx(0.5, abs=0.01)
    assert not any(saved[name][~mask].any() for name, mask in run.masks().items())


def test_str_trains_the_gpt_and_reports_the_sparsity_that_it_reached():
    words = "method=str", "pattern=unstructured", "trainer.steps=20", "optimizer.lr=0.02"
    run = wb.train(*TINY, *words, "method.initial=-4.0")
    assert run.summary["metrics"]["eval/loss"] < run.history[0]["train/loss"] - 0.4
    saved = safetensors.torch.load(weights(run))
    for name in run.masks():
        zeros = float((saved[name] == 0).float().mean())
        assert 0 < zeros == pytest.approx(run.summary["layers"][name]["sparsity"])


def test_the_rate_starts_over_with_each_round():
    run = wb.train(*TINY, "method=asp", "trainer.log_every=1")
    rates = [row["train/lr"] for row in run.history]
    assert rates[:3] == rates[3:] and rates[2] < rates[1]


@pytest.mark.parametrize("words", [["method=s_ste"], ["method=rigl"], ["schedule.dense_finish=2"]])
def test_timing_against_dense_leaves_the_model_as_the_run_did(words):
    model = GPT(256, context=8, width=16, depth=1)
    run = wb.train(*TINY, "pattern=2:4", "trainer.compare_dense=true", *words, model=model)
    assert run.summary["metrics"]["speed/vs_dense"] > 0
    torch.testing.assert_close(
        model.state_dict(), safetensors.torch.load(weights(run)), atol=0, rtol=0
    )


def test_a_model_and_a_method_from_python():
    model = nn.Sequential(nn.Embedding(256, 8), nn.Linear(8, 256))
    state = torch.get_rng_state()
    run = wb.train(*TINY, "backend=cpu", model=model, method=wb.methods.SRSTE(0.5))
    assert type(model[1]) is nn.Linear and wb.check_mask(model[1].weight, "2:4t")
    assert (
        run.config["method"].items()
        >= {"_target_": "workbench.methods.SRSTE", "decay": 0.5}.items()
    )
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("override", ["layers=[head]", "exclude=null"])
def test_the_head_is_pruned_on_request(override):
    assert "head.weight" in wb.train(*TINY, override).masks()


def test_the_cosine_rate():
    factors = [Cosine(warmup=2, final=0.5)(step, 6) for step in range(5)]
    assert factors == pytest.approx([0.5, 1, 1, 0.75 + math.sqrt(2) / 8, 0.75])


class Tripwire(nn.Module):
    def __init__(self, trip):
        super().__init__()
        self.trip, self.steps = trip, 0

    def forward(self, x):
        self.steps += self.training
        return self.trip(x) if self.steps >= 5 else x


def stopped_by(trip, error, message=None):
    model = GPT(256, context=8, width=16, depth=1)
    model.norm = Tripwire(trip)
    with pytest.raises(error, match=message):
        wb.train(*TINY, "out=run", model=model)
    assert Path("run/checkpoints/step-00000003.pt").exists()
    return wb.load_run("run").summary


def test_a_run_that_diverges_names_the_step_and_the_layer():
    summary = stopped_by(lambda x: x * math.nan, wb.TrainingError, "step 5: the output of norm")
    assert (summary["status"], summary["step"]) == ("failed", 4) and "norm" in summary["error"]


def test_an_interrupted_run_says_so():
    def interrupt(x):
        raise KeyboardInterrupt

    assert stopped_by(interrupt, KeyboardInterrupt)["status"] == "interrupted"

"""The scripts beside the studies, at a tiny size."""

import importlib

import pytest
import torch

import workbench as wb
from tests.data.idx_files import write_fashion
from tests.data.own_files import write_language_model, write_text
from tests.processes import CHECKOUT


@pytest.fixture
def script(monkeypatch):
    def load(study, name):
        monkeypatch.syspath_prepend(CHECKOUT / "experiments" / study)
        return importlib.import_module(name)

    return load


def test_the_plain_rigl_drops_the_least_and_grows_the_highest(script):
    weight, growth = torch.tensor([[3.0, -1, 0, 0], [9, 1, 5, 2]])
    mask, momentum = weight != 0, torch.tensor([1.0, 1, 0, 0])
    script("dynamic_sparsity", "collapse").move(weight, mask, momentum, growth, 0.5)
    assert mask.tolist() == [True, False, True, False]
    assert weight.tolist() == [3, 0, 0, 0] and momentum.tolist() == [1, 0, 0, 0]


def test_growing_by_gradient_crowds_a_neuron_and_growing_at_random_does_not(script, monkeypatch):
    collapse, data = script("dynamic_sparsity", "collapse"), write_fashion("data")
    monkeypatch.setattr(collapse, "LOOK_AT", 100)
    monkeypatch.setattr(collapse, "STOP", 101)
    rigl, at_random = (
        collapse.run(wb.data.FashionMNIST(str(data)), 0, 25, grow, 1.0)[0]
        for grow in ("gradient", "random")
    )
    assert at_random < 50 < rigl  # the mean fan-in is 16


def test_an_interval_lies_around_the_ratio_of_the_logged_perplexities(script):
    intervals, model = script("gpt2_one_shot", "intervals"), f"./{write_language_model('lm')}"
    words = ["+exp=gpt2_2to4", f"model.name={model}", f"data.root={write_text('a.txt')}"]
    words += ["data.context=8", "backend=masked", "trainer.precision=fp32", "wandb.mode=disabled"]
    wanda, ria = (
        wb.train(*words, f"method={name}", f"out=runs/gpt2_one_shot/{name}").summary["metrics"]
        for name in ("wanda", "ria")
    )
    text = intervals.ratio(model, "2:4", ("Wanda", "uniform"), ("RIA", "uniform"))
    centre, low, _, high = text.replace("(", "").rstrip(")").split()
    assert centre == f"{wanda['test/perplexity'] / ria['test/perplexity']:.2f}"
    assert float(low) <= float(centre) <= float(high)
    with pytest.raises(SystemExit, match="has no run of .*ALPS"):
        intervals.find(model, "2:4", "ALPS", "uniform")

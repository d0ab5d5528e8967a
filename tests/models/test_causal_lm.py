import math

import pytest
import torch

import workbench as wb
from tests.data.own_files import QUICK, TEXT, write_language_model, write_text
from tests.packing.hugging_face import from_pretrained, gpt2
from workbench.data import TextFiles
from workbench.export import _export
from workbench.models import causal_lm


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    return write_language_model(tmp_path_factory.mktemp("lm"), initializer_range=0.2)


@pytest.fixture
def prune(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    files = f"data.root={write_text('a.txt')}", f"data.validation={write_text('v.txt', TEXT[:300])}"
    words = "+exp=gpt2_2to4", f"model.name='{folder}'", "data.context=16", *files, *QUICK
    return lambda *more: wb.train(*words, *more)


def perplexity(model, folder):
    """By transformers' own tokenizer and loss."""
    from transformers import AutoTokenizer

    windows = torch.tensor(AutoTokenizer.from_pretrained(folder).encode(TEXT[:300])).unfold(
        0, 17, 16
    )
    x, y = windows[:, :-1], windows[:, 1:].contiguous()
    with torch.no_grad():
        return math.exp(model.eval()(x, labels=y, shift_labels=y).loss)


def is_2_of_4(model):
    weights = [p for name, p in model.named_parameters() if ".h." in name and p.ndim == 2]
    return len(weights) == 4 and all(
        ((weight.T.unflatten(1, (-1, 4)) != 0).sum(-1) == 2).all() for weight in weights
    )


@pytest.mark.parametrize("method", ["magnitude", "wanda", "sparsegpt"])
def test_perplexity_before_and_after_pruning(method, prune, folder):
    run, dense = prune(f"method={method}"), from_pretrained(folder)
    pruned, metrics = run.model(), run.summary["metrics"]
    assert is_2_of_4(pruned) and torch.equal(pruned.lm_head.weight, dense.lm_head.weight)
    assert metrics["dense/perplexity"] == pytest.approx(perplexity(dense, folder), rel=1e-5)
    assert metrics["pruned/perplexity"] == pytest.approx(perplexity(pruned, folder), rel=1e-5)
    assert metrics["pruned/perplexity"] != pytest.approx(metrics["dense/perplexity"], rel=1e-3)


def test_a_fine_tuned_model_is_exported_as_a_stock_one(prune, folder):
    run = prune("trainer.steps=10", "optimizer.lr=0.01")
    _export([str(run.path)])
    opened, metrics = from_pretrained(run.path / "export/huggingface"), run.summary["metrics"]
    assert is_2_of_4(opened) and type(run.model()) is type(opened)
    assert metrics["eval/perplexity"] == pytest.approx(perplexity(opened, folder), rel=1e-5)
    assert metrics["eval/perplexity"] < metrics["pruned/perplexity"] / 2


def test_the_config_can_be_changed_and_the_weights_left_out(folder):
    model = causal_lm(folder, pretrained=False, n_layer=3)
    assert len(model.transformer.h) == 3
    assert not torch.equal(model.lm_head.weight, from_pretrained(folder).lm_head.weight)


def test_half_precision_weights_are_trained_in_float32():
    gpt2().half().save_pretrained("half")
    assert causal_lm("half").dtype == torch.float32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 17}, "takes 16 tokens at most"),
        ({"vocab_size": 999}, "the data has 999. Use data=text data.tokenizer="),
        ({"n_layers": 2}, "Did you mean 'n_layer'"),
        ({"n_layer": 2}, "has no weights for transformer.h.1"),
        ({"name": "./none"}, "name ./none is not a folder"),
        ({"name": "."}, "cannot load the model"),
    ],
)
def test_what_is_refused(options, message, folder):
    with pytest.raises(wb.InputError, match=message):
        causal_lm(**{"name": folder, **options})


def test_text_in_another_vocabulary_is_reported(folder):
    with pytest.warns(wb.WorkbenchWarning, match="the data has 100"):
        causal_lm(folder, vocab_size=100)


def test_a_folder_with_no_tokenizer_is_refused():
    gpt2().save_pretrained("bare")
    with pytest.raises(wb.InputError, match="bare has no tokenizer"):
        TextFiles(write_text("a.txt"), tokenizer="bare")


def test_a_model_that_sees_ahead_is_refused():
    from transformers import BertConfig

    sizes = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    BertConfig(**sizes).save_pretrained("bert")
    with pytest.raises(wb.InputError, match="not a causal language model"):
        causal_lm("bert", pretrained=False)

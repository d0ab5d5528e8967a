import math
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.data.own_files import QUICK, TEXT, write_language_model, write_text
from tests.packing.hugging_face import from_pretrained, gpt2, tiny
from workbench.data import TextFiles
from workbench.export import _export
from workbench.models import causal_lm
from workbench.models._hub_config import deriving_nothing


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


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_dtype_lasts_through_to_the_export(dtype, prune, folder):
    run = prune(f"+model.dtype={dtype}", "method=sparsegpt")
    _export([str(run.path)])
    opened, metrics = from_pretrained(run.path / "export/huggingface"), run.summary["metrics"]
    assert opened.dtype == run.model().dtype == getattr(torch, dtype) and is_2_of_4(opened)
    assert metrics["pruned/perplexity"] == pytest.approx(perplexity(opened, folder), rel=1e-4)


def test_bfloat16_trains_and_float16_is_refused(prune):
    words = "trainer.steps=10", "optimizer.lr=0.01"
    metrics = (run := prune("+model.dtype=bf16", *words)).summary["metrics"]
    assert run.model().dtype == torch.bfloat16 and is_2_of_4(run.model())
    assert metrics["eval/perplexity"] < metrics["pruned/perplexity"] / 2
    with pytest.raises(wb.InputError, match="float16 weights cannot be trained"):
        prune("+model.dtype=float16", *words)


def test_an_export_has_the_tokenizer_and_the_sources_settings(prune):
    from transformers import AutoTokenizer, GenerationConfig

    source = write_language_model("source")
    GenerationConfig(do_sample=True, temperature=0.3, eos_token_id=0).save_pretrained(source)
    _export([str(prune("model.name=./source").path), "--out", "out"])
    opened = from_pretrained("out/huggingface")
    assert opened.config.use_cache and opened.generation_config.use_cache is not False
    assert opened.generation_config.temperature == 0.3
    ours, theirs = (AutoTokenizer.from_pretrained(own) for own in ("out/huggingface", source))
    assert ours.encode(TEXT) == theirs.encode(TEXT)


def test_an_export_from_python_finds_the_tokenizer_or_says_so(folder):
    tokens = torch.ones(1, 4, dtype=torch.long)
    assert not wb.export_model(from_pretrained(folder), "found", tokens).notes
    assert Path("found/huggingface/tokenizer.json").exists()
    assert "huggingface has no tokenizer" in repr(wb.export_model(gpt2(), "none", tokens))
    with pytest.raises(wb.InputError, match="cannot load a tokenizer from|holds none"):
        wb.export_model(gpt2(), "bad", tokens, tokenizer="./none")


def test_what_derives_from_a_changed_key_follows_it():
    tiny("llama").save_pretrained("llama")
    tiny("llama", head_dim=6).save_pretrained("own")
    assert causal_lm("llama", pretrained=False, hidden_size=64).config.head_dim == 16
    assert causal_lm("llama", pretrained=False, hidden_size=64, head_dim=4).config.head_dim == 4
    assert causal_lm("own", pretrained=False, hidden_size=64).config.head_dim == 6


def test_a_run_from_before_that_still_opens_and_resumes(monkeypatch):
    tiny("llama", vocab_size=256).save_pretrained("llama")
    model = "model=causal_lm model.name=./llama model.pretrained=false +model.hidden_size=64"
    with deriving_nothing():
        run = wb.train(*model.split(), "data.context=8", "trainer.steps=2", *QUICK)
    path = run.path / "config.yaml"  # and then, this key was stored and ignored
    path.write_text(path.read_text().replace("  hidden_size:", "  dtype: bfloat16\n  hidden_size:"))
    for opened in (run.model(), wb.train(f"resume={run.path}", "trainer.steps=3").model()):
        assert (opened.config.head_dim, opened.dtype) == (8, torch.float32)


def test_a_composite_config_gets_the_same_checks():
    from transformers import AutoModelForCausalLM, Gemma3Config

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text = {**sizes, "vocab_size": 64, "max_position_embeddings": 32, "head_dim": 4}
    vision = {**sizes, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    AutoModelForCausalLM.from_config(config).save_pretrained("gemma")
    assert not causal_lm("gemma").config.text_config.use_cache
    with pytest.raises(wb.InputError, match="takes 32 tokens at most"):
        causal_lm("gemma", context=33)
    with pytest.raises(wb.InputError, match="Did you mean 'num_hidden_layers'"):
        causal_lm("gemma", text_config={"num_hidden_layer": 2})
    deeper = causal_lm("gemma", pretrained=False, num_hidden_layers=7).config
    assert len(deeper.text_config.layer_types) == 7 and deeper.vision_config.num_hidden_layers == 1

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import workbench as wb
from tests.data.own_files import QUICK, write_language_model, write_text
from tests.packing.hugging_face import from_pretrained, gpt2, tiny
from tests.processes import TINY
from workbench.export import _export
from workbench.tracking.origin import Origin

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:fan_in_fan_out")]
TOKENS = torch.arange(24).view(3, 8)


def adapted(model, **options):
    import peft

    return peft.get_peft_model(
        model, peft.LoraConfig(**{"target_modules": "all-linear", **options})
    )


def adapters_optimizer(model):
    return torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], 0.02)


def train(model, optimizer):
    model.train()
    for _ in range(5):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    return model.eval()(TOKENS).logits


def assert_2_of_4(model):
    weights = [p for name, p in model.named_parameters() if p.ndim == 2 and ".0." in name]
    for weight in weights:
        assert wb.check_mask(weight.T if model.config.model_type == "gpt2" else weight)
    assert len(weights) >= 4


@pytest.mark.parametrize("order", ["adapt first", "prune first", "finalize", "copy"])
@pytest.mark.parametrize("backend", ["masked", "cpu"])
@pytest.mark.parametrize("make", [gpt2, lambda: tiny("llama")], ids=["gpt2", "llama"])
def test_pefts_own_merge_keeps_the_pattern_and_the_outputs(make, backend, order):
    base, options = make(), {"exclude": "lm_head", "backend": backend}
    if order == "prune first":
        wb.sparsify(base, **options)
    model = adapted(base, lora_dropout=0.1)
    optimizer = adapters_optimizer(model)
    if order != "prune first":
        sparsifier = wb.sparsify(model, optimizer, **options)
        assert all(name.endswith("base_layer.weight") for name in sparsifier.masks())
    before = model.eval()(TOKENS).logits
    expected = train(model, optimizer)
    assert (expected - before).abs().max() > 0.05
    assert all(own.all() for name, own in model.named_parameters() if "lora_" in name)
    model = sparsifier.finalize() if order == "finalize" else model
    merged = (copy.deepcopy(model) if order == "copy" else model).merge_and_unload()
    assert_2_of_4(merged)
    torch.testing.assert_close(merged(TOKENS).logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("convolution", [False, True])
def test_a_layer_against_the_formula(convolution, dropout):
    layer = nn.Conv2d(8, 6, 3) if convolution else nn.Linear(8, 6)
    x, product = (
        (torch.randn(2, 8, 5, 5), functional.conv2d)
        if convolution
        else (torch.randn(2, 8), functional.linear)
    )
    model = adapted(
        nn.Sequential(layer),
        target_modules=["0"],
        r=2,
        lora_alpha=6,
        lora_dropout=dropout,
        init_lora_weights=False,
    )
    (mask,) = wb.sparsify(model, adapters_optimizer(model), backend="cpu").masks().values()
    a, b = (own for own in model.parameters() if own.requires_grad)
    update = 3 * torch.einsum("or,r...->o...", b.flatten(1), a) * mask
    torch.manual_seed(1)
    expected = product(x, layer.weight, layer.bias) + product(
        functional.dropout(x, dropout), update
    )
    torch.manual_seed(1)
    found = model(x)
    ours, theirs = (torch.autograd.grad(y.square().sum(), (a, b)) for y in (found, expected))
    torch.testing.assert_close((found, ours), (expected, theirs), rtol=1e-4, atol=1e-4)
    with model.disable_adapter():
        torch.testing.assert_close(model(x), product(x, layer.weight, layer.bias))


def test_calibration_sees_the_base_model():
    plain = tiny("llama")
    model = adapted(copy.deepcopy(plain), init_lora_weights=False)
    for own in (plain, model):
        wb.sparsify(own, None, "sparsegpt", calibration=[TOKENS], exclude="lm_head")
    torch.testing.assert_close(model.unload().state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_what_cannot_work_is_said():
    model = adapted(tiny("llama"), use_dora=True)
    with pytest.warns(wb.WorkbenchWarning, match="such as DoRA.* and of 13 more cannot be masked"):
        wb.sparsify(model)
    model = adapted(tiny("llama"))
    with pytest.raises(wb.InputError, match="only adapters do. Use 'magnitude'"):
        wb.sparsify(model, adapters_optimizer(model), "set", "unstructured", 0.5, total_steps=9)
    with pytest.warns(wb.WorkbenchWarning, match="gains nothing over 'magnitude'"):
        wb.sparsify(model, adapters_optimizer(model), "sr_ste")
    assert "merge_and_unload" in wb.export_model(model, "out", TOKENS).skipped["huggingface"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_group_trains_only_adapters_and_stores_the_merge(dtype, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", "cache")
    folder = write_language_model("lm", initializer_range=0.2)
    words = ["+exp=gpt2_2to4", "model.name=./lm", f"data.root={write_text('a.txt')}", *QUICK]
    words += ["data.context=16", f"+model.dtype={dtype}", "method=sparsegpt", "optimizer.lr=0.01"]
    pruned = wb.train(*words).model()
    run = wb.train(*words, "lora=default", "lora.rank=4", "trainer.steps=20", "out=run")
    metrics = run.summary["metrics"]
    assert metrics["eval/loss"] < metrics["pruned/loss"] - 0.1
    _export(["run"])
    opened = from_pretrained("run/export/huggingface")
    assert_2_of_4(opened)
    for name, weight in opened.named_parameters():
        same = torch.equal(weight, pruned.get_parameter(name))
        assert same == (name not in run.masks())
    data = wb.data.TextFiles("a.txt", tokenizer=folder, context=16, eval_windows=16)
    x, y = next(data.batches("eval", 16))
    loss = functional.cross_entropy(opened(x).logits.flatten(0, 1).float(), y.flatten())
    assert loss.item() == pytest.approx(metrics["eval/loss"], rel=1e-3)


def test_the_group_resumes_exactly():
    words = [*TINY, "method=gmp", "pattern=unstructured", "sparsity=0.6", "lora=default"]
    words += ["lora.dropout=0.1", "lora.layers=*mlp*", "trainer.checkpoint_every=2", "backend=cpu"]
    words += ["trainer.checkpoints_kept=9", "trainer.activation_checkpointing=true"]
    whole = wb.train(*words, "trainer.compare_dense=true", "out=whole")

    def stop(event):
        if event.step == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        wb.train(*words, "out=cut", callbacks=stop)
    halfway = wb.load_run("cut").model().state_dict()
    torch.testing.assert_close(halfway, Origin("whole@4").model().state_dict(), rtol=0, atol=0)
    assert (
        halfway["blocks.0.mlp.up.weight"].ne(0).sum()
        == whole.masks(4)["blocks.0.mlp.up.weight"].sum()
    )
    resumed = wb.train("resume=cut").model().state_dict()
    torch.testing.assert_close(resumed, whole.model().state_dict(), rtol=0, atol=0)
    assert whole.summary["metrics"]["speed/vs_dense"] > 0


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("lora.rank=0", "lora: rank must be a whole number"),
        ("lora.layers=mpl", "lora: unknown layer 'mpl'"),
        ("+lora.r=3", "unknown key 'lora.r'"),
        ("method=set", "only adapters do"),
        ("shrink.at=2", "do not combine"),
    ],
)
def test_what_the_group_refuses(word, message):
    with pytest.raises(wb.InputError, match=message):
        wb.train(*TINY, "lora=default", *["method=magnitude"] * ("method" not in word), word)

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import workbench as wb
from tests.packing.hugging_face import Logits, from_pretrained, gpt2
from tests.packing.models import Tied, bits, holding, mlp
from tests.processes import TINY, python
from workbench.export import _export, export_model
from workbench.nn import SemiSparseActivationLinear, SemiSparseLinear
from workbench.packing.export import _FORMATS

OUT = Path("out")
BOTH = ["packed.safetensors", "state_dict.pt"]
TOKENS = torch.arange(16).view(2, 8)


def names(folder=OUT):
    return sorted(path.name for path in folder.iterdir())


def pruned(model):
    return wb.sparsify(model, backend="masked").finalize()


def test_a_2_4_linear_in_each_format():
    layer, stock, x = nn.Linear(256, 256), nn.Linear(256, 256), torch.randn(64, 256)
    wb.sparsify(layer, torch.optim.SGD(layer.parameters()), "sr_ste", backend="cpu")
    before, kind = bits(layer), type(layer)
    report = export_model(layer, OUT, x)
    assert names() == BOTH and (bits(layer), type(layer), layer.training) == (before, kind, True)
    stock.load_state_dict(torch.load(OUT / "state_dict.pt", weights_only=True), strict=True)
    assert bits(stock) == before == bits(wb.load_packed(OUT / BOTH[0], nn.Linear(256, 256)))
    packed, plain = ((OUT / name).stat().st_size for name in BOTH)
    assert packed < 0.54 * plain and f"{packed:,}" in str(report) and f"{plain:,}" in str(report)
    assert report.dense_size == 4 * 257 * 256
    difference = float((layer(x) - stock(x)).detach().abs().max())
    assert [own.difference for own in report.written.values()] == [difference] * 2


def test_a_run_time_layer_is_exported_pruned():
    layer = SemiSparseLinear(16, 16, bias=False)
    export_model(layer, OUT, torch.randn(4, 16))
    weight = torch.load(OUT / "state_dict.pt", weights_only=True)["weight"]
    assert torch.equal(weight.T, layer(torch.eye(16))) and layer.weight.all()


def test_a_shrunk_model_needs_no_zeros_and_is_rebuilt_from_its_file():
    model, x = mlp(), torch.randn(4, 16)
    for _ in range(2):
        wb.shrink(model, x, sparsity=0.5)
    export_model(model, OUT, x)
    rebuilt, stock = wb.load_packed(OUT / BOTH[0], mlp()), mlp(hidden=8)
    stock.load_state_dict(torch.load(OUT / "state_dict.pt", weights_only=True))
    assert bits(rebuilt) == bits(stock) == bits(model) and repr(rebuilt) == repr(stock)


def test_tied_weights_stay_tied():
    export_model(pruned(Tied()), OUT, (TOKENS,))
    state = torch.load(OUT / "state_dict.pt", weights_only=True)
    assert state["head.weight"] is state["embedding.weight"] and state["head.weight"].all()


def test_an_earlier_export_goes_only_on_request_and_then_wholly():
    x = torch.randn(2, 16)
    export_model(pruned(mlp()), OUT, x)
    (OUT / "notes.txt").touch()
    first = (OUT / "state_dict.pt").read_bytes()
    with pytest.raises(wb.InputError, match="already holds packed.safetensors, state_dict.pt"):
        export_model(mlp(), OUT, x)
    assert (OUT / "state_dict.pt").read_bytes() == first
    report = export_model(mlp(), OUT, x, overwrite=True)
    assert "packed.safetensors is not written: the model is dense" in str(report)
    assert names() == ["notes.txt", "state_dict.pt"]
    assert (OUT / "state_dict.pt").read_bytes() != first


def test_a_folder_that_is_not_ours_is_never_replaced():
    (OUT / "huggingface" / "hub").mkdir(parents=True)
    with pytest.raises(wb.InputError, match="not part of an export"):
        export_model(mlp(), OUT, torch.randn(2, 16), overwrite=True)
    assert names(OUT / "huggingface") == ["hub"]


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_an_export_that_computes_something_else_is_not_kept(monkeypatch, factor):
    save = torch.save
    monkeypatch.setattr(torch, "save", lambda s, to: save({k: s[k] * factor for k in s}, to))
    with pytest.raises(wb.WorkbenchError, match="from state_dict.pt, the model's output differs"):
        export_model(pruned(mlp()), OUT, torch.randn(2, 16))
    assert not names()


def test_a_load_that_does_nothing_does_not_pass_the_check(monkeypatch):
    idle = _FORMATS["state_dict.pt"]._replace(load=lambda path, model: model)
    monkeypatch.setitem(_FORMATS, "state_dict.pt", idle)
    with pytest.raises(wb.WorkbenchError, match="output differs"):
        export_model(mlp(), OUT, torch.randn(2, 16))


@pytest.mark.parametrize(
    ("make", "inputs", "cause"),
    [
        (mlp, torch.ones(2, 5), "cannot take example_inputs"),
        (mlp, torch.ones(0, 16), "returns no values"),
        (mlp, torch.full((2, 16), torch.nan), "holds NaN"),
        (holding, torch.ones(2, 16), "no weights"),
        (lambda: SemiSparseActivationLinear(16, 16), torch.ones(4, 16), "prunes its input"),
    ],
)
def test_what_cannot_be_checked_is_refused(make, inputs, cause):
    with pytest.raises(wb.InputError, match=cause):
        export_model(make(), OUT, inputs)
    assert not OUT.exists()


def test_from_pretrained_opens_a_hugging_face_model():
    model = pruned(gpt2()).eval()
    export_model(model, OUT, {"input_ids": TOKENS})
    assert names() == ["huggingface", *BOTH]
    opened = from_pretrained(OUT / "huggingface")
    assert bits(opened) == bits(model) and torch.equal(opened(TOKENS).logits, model(TOKENS).logits)
    assert wb.check_mask(opened.transformer.h[0].mlp.c_fc.weight.T, "2:4")
    assert opened.lm_head.weight is opened.transformer.wte.weight


def test_a_config_that_computes_something_else_fails_the_check():
    model = gpt2(activation_function="relu")
    model.config.activation_function = "tanh"
    with pytest.raises(wb.WorkbenchError, match="from huggingface, the model's output differs"):
        export_model(model, OUT, TOKENS)


def test_a_config_that_no_longer_gives_the_shapes_is_reported():
    model = gpt2(n_inner=24)
    model.config.n_inner = 64
    report = export_model(pruned(model), OUT, TOKENS)
    assert names() == BOTH and "c_fc.weight its shape (16, 24)" in report.skipped["huggingface"]


def test_the_command():
    run = wb.train(*TINY, "out='a b=c'")
    said = python("-m", "workbench.export", "a b=c").stdout
    folder = run.path / "export"
    final = safetensors.torch.load_file(run.path / "model.safetensors")
    plain = torch.load(folder / "state_dict.pt", weights_only=True)
    assert plain.keys() == final.keys() and all(torch.equal(plain[k], final[k]) for k in final)
    fresh = wb.load_packed(folder / BOTH[0], type(run.model())(256, 8, width=16, depth=1))
    assert bits(fresh) == bits(run.model())
    assert all(f"{(folder / name).stat().st_size:,}" in said for name in BOTH)
    with pytest.raises(wb.InputError, match="add --overwrite"):
        _export(["a b=c"])
    (run.path / "summary.json").write_text(json.dumps({**run.summary, "status": "interrupted"}))
    with pytest.warns(wb.WorkbenchWarning, match="'interrupted'"):
        _export(["a b=c", "--overwrite"])


def test_a_run_of_a_hugging_face_model():
    drop = [f"~model.{key}" for key in ("width", "depth", "heads", "activation")]
    target = f"model._target_={Logits.__module__}.Logits"
    run = wb.train(*TINY, *drop, target, "out=run")
    _export(["run", "--out", "out"])
    opened = from_pretrained(OUT / "huggingface")
    assert torch.equal(opened(TOKENS).logits, run.model()(TOKENS))


def test_a_run_that_the_command_cannot_rebuild():
    wb.train(*TINY, "out=run", model=Logits(256, 8))
    with pytest.raises(wb.InputError, match="a Logits, was given in Python.*export_model"):
        _export(["run"])
    with pytest.raises(wb.InputError, match="is not a run"):
        _export(["nowhere"])

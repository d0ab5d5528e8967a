"""`storage=sparse`, and the memory that every run logs."""

import numpy as np
import pytest
import safetensors.torch
import torch

import workbench as wb
from tests.training import small
from tests.training.small import assert_same_bits, cut_back, launch, resume, train
from workbench.nn import CompressedLinear
from workbench.nn.compressed.swap import decompress

SPARSE = {"storage": "sparse", "pattern": "unstructured", "sparsity": 0.75}
MOVING = SPARSE | {"schedule": {"_target_": "workbench.schedules.Constant", "refresh_every": 2}}


class Vast(torch.nn.Module):
    """Its second layer would take 160 GB dense, so a test fails if anything makes that."""

    def __init__(self, width=200_000):
        super().__init__()
        sizes = (8, width), (width, width)
        self.first, self.second = (torch.nn.Linear(*own) for own in sizes)
        self.head = torch.nn.Linear(width, 4)

    def forward(self, x):
        return self.head(self.second(self.first(x).relu()).relu())


class Own(small.Net):
    def __init__(self):
        super().__init__()
        self.body[0][0] = CompressedLinear(8, 16, sparsity=0.75)


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("set", {}),
        ("rigl", {"allocation": "erk", "trainer__ema": 0.5, "trainer__accumulate": 2}),
        ("srigl", {"pattern": "fan_in", "trainer__no_decay": ["biases"]}),
        ("static", {"pattern": "2:4", "sparsity": None, "schedule": {}}),
    ],
)
def test_a_run_resumes_exactly(method, changes):
    options = MOVING | changes | {"trainer__checkpoint_every": 5, "trainer__checkpoints_kept": 9}
    run = train(method, out="whole", **options)
    assert isinstance(run.model().body[0][0], CompressedLinear)
    first, last = (run.masks(step)["body.0.0.weight"] for step in (0, 12))
    assert torch.equal(first, last) == (method == "static")
    assert_same_bits(resume(cut_back(run, 5, "cut")), run)


@pytest.mark.parametrize("stored", ["uniform", "global", "auto"])  # the last two by older versions
def test_a_method_whose_own_allocation_is_global_runs_and_resumes_as_uniform(stored):
    options = MOVING | {"trainer__checkpoint_every": 5, "trainer__checkpoints_kept": 9}
    run = train("granet", out="whole", **options)
    text = (run.path / "config.yaml").read_text()
    assert "\nallocation: uniform\n" in text
    cut = cut_back(run, 5, "cut")
    (cut / "config.yaml").write_text(
        text.replace("\nallocation: uniform", f"\nallocation: {stored}")
    )
    assert_same_bits(wb.train(f"resume={cut}"), run)


def test_so_does_a_model_that_makes_its_own_compressed_layers():
    options = MOVING | {"storage": "dense", "model": {"_target_": f"{__name__}.Own"}}
    run = train("granet", trainer__checkpoint_every=5, trainer__checkpoints_kept=9, **options)
    assert_same_bits(resume(cut_back(run, 5, "cut")), run)


def test_it_is_the_run_that_dense_storage_gives_from_the_same_start():
    start = train("static", out="start", trainer__steps=0, **SPARSE).path
    options = MOVING | {"init_from": str(start), "trainer__ema": 0.5}
    ours = train("rigl", out="ours", **options)
    masked = train("rigl", out="masked", **options | {"storage": "dense", "init_with": "both"})
    expected = masked.model().state_dict()
    torch.testing.assert_close(decompress(ours.model()).state_dict(), expected)
    torch.testing.assert_close(ours.model(into=small.Net()).state_dict(), expected)
    torch.testing.assert_close(ours.masks(), masked.masks())
    for row, theirs in zip(ours.history, masked.history, strict=True):
        assert row.keys() == theirs.keys()
        alike = [
            key for key in row if key.startswith(("mask/", "flops/", "memory/dense", "train/"))
        ]
        assert {k: row[k] for k in alike} == pytest.approx({k: theirs[k] for k in alike}, rel=1e-4)


def test_the_average_moves_with_the_mask():
    mean = {}

    def follow(event):
        layer = event.model.body[0][0]
        now, kept = layer.to_dense().weight.data, event.sparsifier.masks()["body.0.0.weight"]
        mean["own"] = (mean.get("own", now) * kept + now) / 2

    run = train("set", follow, trainer__ema=0.5, **MOVING)
    model = run.model()
    model.load_state_dict(safetensors.torch.load_file(run.path / "ema/model.safetensors"))
    torch.testing.assert_close(model.body[0][0].to_dense().weight.data, mean["own"])


def test_a_model_that_would_not_fit_dense_trains_and_resumes(capsys):
    options = MOVING | {"sparsity": 0.999999, "layers": "second", "trainer__steps": 4}
    options |= {"model": {"_target_": f"{__name__}.Vast"}, "trainer__compare_dense": True}
    run = train("set", out="vast", trainer__checkpoint_every=2, **options)
    metrics = run.summary["metrics"]
    assert metrics["layer/second.weight/sparsity"] == pytest.approx(0.999999, abs=1e-6)
    assert metrics["memory/weights_bytes"] < 2e7 < 1.6e11 < metrics["memory/dense_weights_bytes"]
    said = capsys.readouterr().out
    assert "160.1 GB weights" in said and "99.9999%" in said and "not timed: a dense copy" in said
    assert_same_bits(resume(cut_back(run, 2, "cut")), run)
    with pytest.raises(wb.InputError, match=r"second.weight would need 40,000,000,000 bytes"):
        run.masks()


def test_a_run_is_exported_as_a_packed_file():
    model, x = train("set", **MOVING).model(), small.Points.inputs
    wb.export_model(model, "exported", x)
    with torch.device("meta"):
        hollow = small.Net()
    for into, storage in ((hollow, "sparse"), (small.Net(), "dense")):
        loaded = wb.load_packed("exported/packed.safetensors", into, storage=storage)
        torch.testing.assert_close(loaded(x), model(x))


def test_a_model_that_cannot_fit_even_so_is_refused_with_its_bytes():
    model = {"_target_": f"{__name__}.Vast", "width": 10**6}
    with pytest.raises(wb.InputError, match=r"would need 7,000,\d{3},\d{3},\d{3} bytes"):
        train("set", model=model, layers="second", **SPARSE)


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("sr_ste", {}, "'sr_ste' needs a dense latent weight"),
        ("gmp", {}, "'gmp' has a dense phase"),
        ("set", {"permute": True}, "permute needs dense weights"),
        ("set", {"shrink__at": 0.5, "shrink__sparsity": 0.5}, "shrink.at needs dense weights"),
        ("set", {"allocation": "global"}, "'global' ranks dense weights"),
        ("set", {"storage": "csr"}, "storage 'csr'"),
    ],
)
def test_what_needs_dense_weights_is_refused(method, changes, message):
    with pytest.raises(wb.InputError, match=message):
        train(method, **SPARSE | changes)


def test_a_model_given_in_python_keeps_its_largest_weights():
    model = small.Net()
    weight = model.body[0][0].weight.detach().clone()
    config = small.config("static", trainer__steps=0, trainer__eval_before=True, **SPARSE)
    metrics = launch(config, model).summary["metrics"]
    assert "pruned/loss" in metrics and "dense/loss" not in metrics
    least = weight.abs().flatten().topk(32).values[-1]
    assert torch.equal(model.body[0][0].to_dense().weight, weight * (weight.abs() >= least))


def test_a_transformer_is_built_compressed_and_timed_against_dense():
    words = "storage=sparse", "method=rigl", "pattern=unstructured", "sparsity=0.8"
    run = wb.train("+exp=smoke", *words, "wandb.mode=disabled", "trainer.compare_dense=true")
    kinds = [type(own) for own in run.model().blocks.modules()]
    assert CompressedLinear in kinds and torch.nn.Linear not in kinds
    assert run.summary["metrics"]["speed/vs_dense"] > 0
    assert np.isfinite(run.summary["metrics"]["test/loss"])


def test_every_run_logs_its_memory_beside_the_dense_models(capsys):
    count = sum(own.numel() for own in small.Net().parameters())
    dense = {"weights": 4 * count, "gradients": 4 * count, "optimizer": 8 * count + 6 * 4}
    masked, ours = (
        train("set", out=own, **SPARSE | {"storage": own}).summary["metrics"]
        for own in ("dense", "sparse")
    )
    for part, size in dense.items():
        assert masked[f"memory/dense_{part}_bytes"] == ours[f"memory/dense_{part}_bytes"] == size
        assert masked[f"memory/{part}_bytes"] == size
    spared, kept = 96 + 120, 32 + 40
    assert ours["memory/optimizer_bytes"] == dense["optimizer"] - 8 * spared
    assert ours["memory/weights_bytes"] == dense["weights"] - 4 * spared + 2 * kept + 4 * (17 + 11)
    assert ours["memory/peak_bytes"] > 1e7 and "peak memory" in capsys.readouterr().out

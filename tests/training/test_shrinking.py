import json

import pytest
import torch

import workbench as wb
from tests.data.idx_files import write_fashion
from tests.processes import TINY
from workbench.models import MLP
from workbench.training.config.compose import compose_job, parse_request
from workbench.training.config.settings import read_settings


def fashion(*overrides, **objects):
    data = f"data.root='{write_fashion('data')}'"
    words = ["+exp=fashion_shrink", data, "model.hidden=[32,16]", *TINY[4:], *overrides]
    return wb.train(*words, **objects)


def test_a_run_that_shrinks_twice(capsys):
    model = MLP(784, 10, [32, 16])
    run = fashion("shrink.at=[2,4]", "shrink.sparsity=0.5", "method=ste", model=model)
    first, second = (row for row in run.history if "shrink/difference" in row)
    sizes = [785 * a + (a + 1) * b + (b + 1) * 10 for a, b in ((32, 16), (16, 8), (8, 4))]
    assert [first["shrink/parameters_before"], first["shrink/parameters_after"]] == sizes[:2]
    assert second["shrink/parameters_after"] == sizes[2] and second["step"] == 4
    assert "shrink/latency_ms_before" in first and "shrink/latency_ms_after" in first
    assert f"{sizes[0]:,} -> {sizes[1]:,} parameters" in capsys.readouterr().out
    assert "16 -> 8" in run.summary["shrink_reports"]["4"]
    assert [len(run.masks(step)["hidden.1.weight"]) for step in (2, 3, 4, 5)] == [16, 8, 8, 4]
    assert wb.check_mask(model.hidden[1].weight, "2:4t")

    view = wb.explore(run, "hidden.1.weight")
    for view.colour.value in ("mask", "weight", "change", "flips"):
        for view.time.value in (2, 3, 6):
            across = (view.colour.value, view.time.value) == ("change", 3)
            assert "shrunk" in view.message.value if across else not view.message.value
    assert "of 4" in view._caption.value

    torch.testing.assert_close(
        run.model(into=MLP(784, 10, [32, 16])).state_dict(), model.state_dict()
    )
    (run.path / "model.safetensors").unlink()
    torch.testing.assert_close(
        run.model(into=MLP(784, 10, [32, 16])).state_dict(), model.state_dict()
    )


def test_channel_masks_become_a_smaller_dense_model():
    run = fashion("shrink.sparsity=null", "method=magnitude", "pattern=channel", "sparsity=0.25")
    (row,) = (row for row in run.history if "shrink/difference" in row)
    assert row["shrink/accuracy_after"] == row["eval/accuracy"] and row["shrink/difference"] < 1e-5
    model = run.model()
    assert model.hidden[1].weight.shape == (12, 24) and model.hidden[1].weight.all()


def test_a_permuted_and_shrunk_gpt_is_rebuilt():
    run = wb.train(*TINY, "permute=true", "shrink.at=3", "shrink.sparsity=0.5")
    model = run.model()
    assert model.blocks[0].attention.heads == 2
    assert model(torch.zeros(1, 8, dtype=torch.long)).shape == (1, 8, 256)


def test_a_run_and_a_config_from_before_shrinking_still_open():
    run = wb.train(*TINY)
    summary = {key: value for key, value in run.summary.items() if key != "structure"}
    (run.path / "summary.json").write_text(json.dumps(summary))
    assert run.model().head.in_features == 16
    config = compose_job(parse_request([]), TINY)
    old = {key: value for key, value in config.items() if key not in ("shrink", "permute")}
    assert read_settings(old) == read_settings(config)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["shrink.sparsity=0.5"], "needs a time"),
        (["shrink.at=3"], "needs shrink.sparsity"),
        (["shrink.at=1.0", "shrink.sparsity=0.5"], "between steps 1 and 5"),
        (["shrink.at=3", "shrink.sparsity=0.5", "shrink.exclude=nothing"], "unknown layer"),
    ],
)
def test_refused_before_training(overrides, message, tmp_path):
    with pytest.raises(wb.InputError, match=message):
        wb.train(*TINY, *overrides)
    assert not (tmp_path / "runs").exists()

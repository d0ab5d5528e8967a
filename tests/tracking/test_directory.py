import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import workbench as wb
from tests.processes import TINY
from workbench.models import GPT
from workbench.tracking import history
from workbench.tracking.directory import claim
from workbench.tracking.snapshots import read_snapshot, write_snapshot

METRICS = """train/loss train/accuracy train/lr eval/loss eval/accuracy eval/perplexity test/loss
test/accuracy test/perplexity speed/step_ms speed/samples_per_s speed/tokens_per_s speed/vs_dense
mask/sparsity mask/flip_rate mask/kept_energy layer/blocks.0.mlp.up.weight/flip_rate"""


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_what_a_run_directory_holds():
    run = wb.train(*TINY, "trainer.compare_dense=true", "trainer.checkpoint_every=2")
    summary = json.loads((run.path / "summary.json").read_text())
    assert (summary["format"], summary["status"], summary["step"]) == (1, "finished", 6)
    assert set(METRICS.split()) <= set(summary["metrics"])
    assert {"versions", "commit", "processor", "threads"} <= set(summary["environment"])
    assert not any("=" in path.name for path in [run.path, *run.path.rglob("*")])

    weights = safetensors.torch.load_file(run.path / "model.safetensors")
    assert run.mask_steps == [0, 2, 4, 6] and len(run.masks()) == 4
    for name, mask in run.masks().items():
        assert torch.equal(mask, weights[name] != 0)
        assert summary["layers"][name]["sparsity"] == (~mask).sum().item() / mask.numel()
    assert summary["layers"]["head.weight"]["skipped"] == "excluded"

    checkpoints = sorted(run.path.glob("checkpoints/*"))
    states = [torch.load(path, weights_only=True) for path in checkpoints]
    assert [(state["format"], state["step"]) for state in states] == [(1, 4), (1, 6)]
    torch.testing.assert_close(states[-1]["model"], weights, atol=0, rtol=0)


def test_the_stored_config_repeats_the_run():
    first = wb.train(*TINY, "seed=3", "pattern=2:4", "method=ste")
    second = wb.train("--config-path", str(first.path), "out=null")
    assert len({(run.path / "model.safetensors").read_bytes() for run in (first, second)}) == 1
    assert first.path != second.path


def test_a_run_never_overwrites_anything():
    wb.train(*TINY, "out=run")
    Path("file").write_text("mine")
    before = contents(".")
    for out in ("run", "file", ".", "file/below"):
        with pytest.raises(wb.InputError, match="already exists|cannot create"):
            wb.train(*TINY, f"out={out}")
    assert contents(".") == before


def test_runs_that_start_together_get_a_directory_each():
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(claim, [None] * 32, ["same"] * 32))) == 32


def test_a_snapshot_is_one_bit_a_weight():
    masks = {"a": torch.rand(3, 5, 7) < 0.5, "b": (torch.rand(400, 200) < 0.5).T}
    write_snapshot(Path("masks"), masks)
    torch.testing.assert_close(read_snapshot(Path("masks")), masks)
    assert 10_000 < Path("masks").stat().st_size < 10_500


def test_reading_a_damaged_or_newer_run():
    run = wb.train(*TINY, "out=run")
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "tr')
    assert run.history[-1]["step"] == 6
    Path("run/masks/step-00000006.safetensors").write_bytes(b"?")
    with pytest.raises(wb.InputError, match="cannot read the mask snapshot"):
        run.masks()
    Path("run/summary.json").write_text('{"format": 2}')
    with pytest.raises(wb.InputError, match="has format 2.*Upgrade"):
        wb.load_run("run")
    with pytest.raises(wb.InputError, match="is not a run"):
        wb.load_run(".")


@pytest.mark.parametrize(
    ("override", "masks", "weights"),
    [
        ("snapshots_kept=5", 5, 5),
        ("snapshot_megabytes=0.02", 11, 2),
        ("snapshot_megabytes=0", 2, 0),
    ],
)
def test_snapshots_are_thinned_evenly_to_their_bounds(override, masks, weights):
    run = wb.train(*TINY, "trainer.steps=40", "trainer.snapshot_every=1", f"trainer.{override}")
    steps, files = run.mask_steps, [*run.path.glob("masks/*"), *run.path.glob("weights/*")]
    assert (steps[0], steps[-1]) == (0, 40) and max(np.diff(steps)) <= 2 * 40 / (len(steps) - 1)
    assert len(files) - len(steps) == weights and len(steps) <= masks
    assert "0.02" not in override or 15_000 < sum(file.stat().st_size for file in files) <= 20_000


def test_the_metrics_as_a_frame_and_the_model_rebuilt():
    model = GPT(256, context=8, width=16, depth=1)
    given, run = wb.train(*TINY, model=model), wb.train(*TINY)
    assert run.metrics["train/loss"].tolist() == [row["train/loss"] for row in run.history]
    assert f"{run.summary['metrics']['eval/loss']:.4g}" in run._repr_html_()
    weights = safetensors.torch.load_file(run.path / "model.safetensors")
    Path(run.path, "summary.json").write_text(json.dumps({**run.summary, "sizes": None}))
    torch.testing.assert_close(run.model().state_dict(), weights, atol=0, rtol=0)
    (run.path / "model.safetensors").unlink()  # as if it had stopped at its last checkpoint
    torch.testing.assert_close(run.model().state_dict(), weights, atol=0, rtol=0)
    with pytest.raises(wb.InputError, match="into="):
        given.model()
    with pytest.raises(wb.InputError, match="differ in blocks.1"):
        given.model(into=GPT(256, context=8, width=16, depth=2))
    assert torch.equal(given.model(into=GPT(256, 8, 16, 1)).head.weight, model.head.weight)


def test_a_long_history_is_sampled_without_losing_its_evaluations_or_its_ends(monkeypatch):
    monkeypatch.setattr(history, "_READ_WHOLE", 0)
    rows = [
        {"step": step, "eval/loss" if step % 997 == 0 else "train/loss": 1}
        for step in range(1, 20_001)
    ]
    Path("rows").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 2')
    sampled = history.sample_rows(Path("rows"))
    assert 500 < len(sampled) < 700 and (sampled[0], sampled[-1]) == (rows[0], rows[-1])
    assert [row for row in sampled if "eval/loss" in row] == rows[996::997]
    Path("rows").write_text('{"step": 1}\n?\n{"step": 3}\n')
    with pytest.raises(wb.InputError, match="line 2 .* is damaged"):
        history.read_rows(Path("rows"))

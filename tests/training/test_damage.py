"""Runs that died early, and files that are not as they were written."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.training.small import assert_same_bits, cut_back, resume, train, weights
from workbench.tracking import sharded
from workbench.tracking.lock import locked


def zero_some(file):
    content = file.read_bytes()
    file.write_bytes(content[:-60] + bytes(40) + content[-20:])


def cut_in_half(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def test_a_run_that_died_before_its_config_starts_afresh():
    Path("run").mkdir()
    for name in ("metrics.jsonl", ".lock", ".config.yaml.77.tmp"):
        Path("run", name).touch()
    with locked(Path("run")), pytest.raises(wb.InputError, match="another process"):
        train(out="run")
    assert_same_bits(train(out="run"), train())
    Path("other").mkdir()
    Path("other/metrics.jsonl").write_text("mine")
    with pytest.raises(wb.InputError, match="never overwrites"):
        train(out="other")


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_costs_a_warning(code, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", refuse)
    with pytest.warns(wb.WorkbenchWarning, match="nothing keeps a second process out"):
        assert train(out="run").status == "finished"


def test_a_lock_that_cannot_be_made_is_named():
    Path("run/.lock").mkdir(parents=True)
    with pytest.raises(wb.InputError, match="cannot write to the run"), locked(Path("run")):
        pass


@pytest.mark.parametrize("has_checksum", [True, False])
@pytest.mark.parametrize("damage", [zero_some, cut_in_half])
def test_damaged_final_weights_are_noticed_and_made_again(damage, has_checksum):
    whole = train()
    path = Path(shutil.copytree(whole.path, "run"))
    if not has_checksum:
        summary = {key: own for key, own in whole.summary.items() if key != "weights_crc32"}
        (path / "summary.json").write_text(json.dumps(summary))
        wb.load_run(path).model()
    damage(path / "model.safetensors")
    with pytest.warns(wb.WorkbenchWarning, match="model.safetensors .* from the checkpoint"):
        torch.testing.assert_close(wb.load_run(path).model().state_dict(), weights(whole))
    assert_same_bits(resume(path), whole)


def test_with_no_checkpoint_they_are_refused_and_nothing_is_trained_again():
    run = train()
    zero_some(run.path / "model.safetensors")
    shutil.rmtree(run.path / "checkpoints")
    with pytest.raises(wb.InputError, match="not as it was written"):
        run.model()
    rows = run.history
    with pytest.warns(wb.WorkbenchWarning, match="no longer has its last checkpoint"):
        assert resume(run.path).history == rows


def test_a_damaged_snapshot_is_refused():
    run = train()
    file = run.path / "masks/step-00000012.safetensors"
    file.write_bytes(file.read_bytes()[:-8] + bytes(8))
    with pytest.raises(wb.InputError, match="not as it was written"):
        run.masks()


@pytest.mark.parametrize("counts_its_rows", [True, False])
def test_lost_rows_are_announced(counts_its_rows):
    whole = train(trainer__log_every=1)
    path = cut_back(whole, 9, "run")
    if not counts_its_rows:
        checkpoint = torch.load(file := path / "checkpoints/step-00000009.pt")
        del checkpoint["earlier_rows"]
        torch.save(checkpoint, file)
        assert_same_bits(resume(shutil.copytree(path, "sound")), whole)
    for run in (path, whole.path):
        cut_in_half(run / "metrics.jsonl")
    with pytest.warns(wb.WorkbenchWarning, match="lost rows from before step 9"):
        assert resume(path).status == "finished"
    with pytest.warns(wb.WorkbenchWarning, match="cut short"):
        assert len(whole.history) < 12


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"format": 1, "status": 3}'])
def test_a_damaged_summary_does_not_keep_a_run_from_resuming(content):
    whole = train()
    path = cut_back(whole, 9, "run")
    (path / "summary.json").write_text(content)
    with pytest.warns(wb.WorkbenchWarning, match="summary.json is damaged"):
        assert_same_bits(resume(path), whole)


@pytest.mark.parametrize("finished", [False, True])
def test_nor_does_a_damaged_row(finished):
    whole = train()
    path = Path(shutil.copytree(whole.path, "run")) if finished else cut_back(whole, 9, "run")
    lines = (path / "metrics.jsonl").read_text().splitlines(keepends=True)
    (path / "metrics.jsonl").write_text("".join([lines[0], "\0\0\0\n", *lines[2:]]))
    with pytest.warns(wb.WorkbenchWarning, match="lost rows"):
        run = resume(path)
    assert [row["step"] for row in run.history] == [1, 6, 8, 12]
    torch.testing.assert_close(weights(run), weights(whole), atol=0, rtol=0)


def test_a_read_error_among_the_shards_is_an_ordinary_one(monkeypatch):
    """Which `checkpoints.newest` answers with the older checkpoint."""
    from torch.distributed import checkpoint

    def fail(*_):
        raise OSError(5, "Input/output error")

    with pytest.warns(UserWarning, match="distributed is disabled"):
        checkpoint.save({"shard:a": torch.ones(2)}, checkpoint_id="shards", no_dist=True)
    state = {"a": "shard:a", "shards": sharded._checksums(Path("shards"))}
    assert sharded.read(Path("shards"), state)["a"].tolist() == [1, 1]
    monkeypatch.setattr(checkpoint.FileSystemReader, "read_data", fail)
    with pytest.raises(OSError, match="Input/output"):
        sharded.read(Path("shards"), state)

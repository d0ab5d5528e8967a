"""A resumed run against one that was never stopped."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch

import workbench as wb
from tests.processes import TINY
from tests.training import small
from tests.training.small import assert_same_bits, cut_back, launch, resume, signal_at, train
from workbench.sparsity.methods import BY_NAME
from workbench.training.config.compose import compose_job, parse_request

STORED = Path(__file__).with_name("stored")
CASES = {name: {"method": name} for name in BY_NAME} | {
    "srigl": {"method": "srigl", "pattern": "fan_in", "sparsity": 0.5},
    "str": {"method": wb.methods.STR(-2.5), "pattern": "unstructured"},
    "owl": {"method": "gmp", "pattern": "unstructured", "sparsity": 0.5, "allocation": "owl"},
    "synflow": {"method": wb.methods.SynFlow(rounds=2)},
    "global": {"method": "gmp", "pattern": "unstructured", "sparsity": 0.5, "allocation": "global"},
    "adapter": {"method": wb.methods.SLoPe(adapter_rank=2, adapter_steps=8, mvue=True)},
    "shrunk twice": {"shrink__at": [2, 5], "shrink__sparsity": 0.2},
    "shrunk by masks": {"method": "gmp", "pattern": "channel", "sparsity": 0.5, "shrink__at": 6},
    "permuted": {"method": "magnitude", "permute": True},
    "permuted late": {"method": "asp", "permute": True},
    "distilled": {"task": {"_target_": "workbench.tasks.Distillation"}},
    "fp16": {"trainer__precision": "fp16", "trainer__accumulate": 2},
}


@pytest.mark.parametrize("case", CASES)
def test_a_resume_gives_the_same_bits(case):
    whole = train(
        **CASES[case], model__noisy=True, trainer__checkpoint_every=5, trainer__checkpoints_kept=9
    )
    changes_half_way = case.startswith(("shrunk", "permuted", "asp", "step"))
    for step in (5, 10)[: 1 + changes_half_way]:  # between rows
        assert_same_bits(resume(cut_back(whole, step, f"from-{step}")), whole)


def test_a_resume_before_the_first_checkpoint_and_after_the_last():
    whole = train(model__noisy=True, trainer__eval_before=True)
    for step in (0, 12):
        assert_same_bits(resume(cut_back(whole, step, f"from-{step}")), whole)


def test_a_bias_that_shrinking_added_keeps_its_own_moments():
    def model():
        torch.manual_seed(0)
        layers = [torch.nn.Linear(8, 16), torch.nn.Sigmoid(), torch.nn.Linear(16, 8, bias=False)]
        return torch.nn.Sequential(*layers, torch.nn.Sigmoid(), torch.nn.Linear(8, 4))

    config = small.config("dense", shrink__at=4, shrink__sparsity=0.5, trainer__checkpoints_kept=9)
    whole = launch(config, model())
    assert "2.bias" in small.weights(whole)
    with pytest.raises(wb.InputError, match="given in Python. Give wb.train model="):
        resume(cut_back(whole, 6, "cut"))
    assert_same_bits(resume("cut", model=model()), whole)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_checkpoint_of_its_own_step(number, capsys):
    handler = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt):
        train(callbacks=signal_at(7, number), model__noisy=True, out="run")
    run = wb.load_run("run")
    assert (run.status, run.summary["step"]) == ("interrupted", 7)
    assert "from step 7" in capsys.readouterr().err and signal.getsignal(number) == handler
    assert_same_bits(resume("run"), train(model__noisy=True))


def test_a_signal_that_someone_else_handles_finds_a_checkpoint_and_the_run_goes_on():
    seen = []
    usual = signal.signal(signal.SIGUSR2, lambda *_: seen.append(max(Path().glob("run/check*/*"))))
    try:
        run = train(callbacks=signal_at(7, signal.SIGUSR2), out="run")
    finally:
        signal.signal(signal.SIGUSR2, usual)
    assert run.status == "finished" and [file.name for file in seen] == ["step-00000007.pt"]


@pytest.mark.parametrize("damage", ["cut short", "empty", "one bit"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, capsys):
    whole = train(trainer__checkpoints_kept=3)
    assert [file.name[-5:-3] for file in sorted(whole.path.glob("check*/*"))] == ["06", "09", "12"]
    newest = cut_back(whole, 9, "run") / "checkpoints/step-00000009.pt"
    content = bytearray(newest.read_bytes())
    weight = torch.load(newest, weights_only=True)["model"]["head.weight"]
    content[content.index(weight.numpy().tobytes())] ^= 1
    newest.write_bytes({"cut short": content[:-99], "empty": b"", "one bit": content}[damage])
    assert_same_bits(resume("run"), whole)
    assert "Using that of step 6" in capsys.readouterr().err


def test_with_no_good_checkpoint_nothing_is_thrown_away():
    path = cut_back(train(), 9, "run")
    (path / "checkpoints/step-00000009.pt").write_bytes(b"?")
    rows = wb.load_run(path).history
    with pytest.raises(wb.InputError, match="cannot read the checkpoint .* no other"):
        resume(path)
    assert wb.load_run(path).history == rows


def test_a_config_that_would_change_the_result_is_refused_by_its_keys():
    cut_back(train(), 9, "run")
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    for words, message in (
        (
            ["seed=1", "optimizer.lr=0.5", "trainer.log_every=1"],
            r": optimizer.lr \(.*\), seed \(.*\)\.",
        ),
        (["method=ste"], r"method \(from 'workbench.methods.SRSTE' to"),
        (["trainer.steps=11"], r"trainer.steps \(from 12 to 11"),
        (["trainer.steps=20", "trainer.schedule_steps=20"], "schedule_steps"),
        (["schedule.refresh_every=1.0"], "refresh_every"),
        (["out=elsewhere"], "stays in"),
        (["sead=1"], "Did you mean 'seed'"),
    ):
        with pytest.raises(wb.InputError, match=message):
            wb.train("resume=run", *words)
    with pytest.raises(wb.InputError, match="resume: .*nowhere has no readable config.yaml"):
        wb.train("resume=nowhere")
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*.*")}


def test_the_first_command_with_resume_added_resumes():
    words = [*TINY, "method=rigl", "model.activation=relu2", "backend=cpu"]
    whole = wb.train(*words)
    assert_same_bits(wb.train(*words, f"resume={cut_back(whole, 3, 'run')}"), whole)


def test_a_run_of_rigl_from_before_its_interval_had_a_floor_goes_on_as_it_was():
    words = [*TINY, "method=rigl", "trainer.steps=20", "trainer.checkpoint_every=5"]
    words += ["trainer.checkpoints_kept=9", "backend=cpu"]
    whole = wb.train(*words, "schedule.refresh_every=0.003")
    again = compose_job(parse_request(words), [*words, f"resume={cut_back(whole, 5, 'run')}"])
    assert_same_bits(launch(again), whole)


def test_a_finished_run_is_left_alone_or_grows_with_its_schedules_as_they_were():
    options = {"pattern": "unstructured", "sparsity": 0.5, "trainer__log_every": 1}
    run = train("gmp", out="run", **options)
    first, times = run.history, {path: path.stat().st_mtime_ns for path in run.path.rglob("*")}
    wb.train("resume=run")
    assert times == {path: path.stat().st_mtime_ns for path in run.path.rglob("*")}
    wb.train("resume=run", "trainer.steps=18")
    rows = wb.train("resume=run", "trainer.steps=24").history
    assert [row["step"] for row in rows if "test/loss" in row] == [24] and rows[:11] == first[:11]
    assert {row["train/lr"] for row in rows[11:]} == {first[-1]["train/lr"]}
    assert_same_bits(run, train("gmp", trainer__steps=24, trainer__schedule_steps=12, **options))
    assert run.config["trainer"]["schedule_steps"] == 12


def test_a_run_of_format_1_opens_and_resumes():
    """Written by the first release: stopped in step 5, with a checkpoint of step 3."""
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    old = wb.load_run("format-1")
    assert (old.status, old.mask_steps) == ("interrupted", [0, 3])
    assert wb.check_mask(old.model().blocks[0].mlp.up.weight, "2:4t")
    run = wb.train("resume=format-1")
    assert [row["step"] for row in run.history] == [1, 2, 3, 4, 5, 6]
    final = safetensors.torch.load_file("format-1-final.safetensors")
    torch.testing.assert_close(small.weights(run), final)
    assert json.loads(Path("format-1/summary.json").read_text())["format"] == 1

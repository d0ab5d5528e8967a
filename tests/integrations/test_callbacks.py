import csv
from pathlib import Path

import pytest
import torch
from torch import nn

import workbench as wb
from tests.integrations import trainings
from tests.integrations.trainings import (
    METHODS,
    SAVED,
    STEPS,
    assert_resumes,
    hf_trainer,
    in_lightning,
    in_transformers,
    options_of,
)
from tests.processes import python

pytestmark = pytest.mark.frameworks
BOTH = pytest.mark.parametrize("train", [in_transformers, in_lightning])


@pytest.fixture(autouse=True)
def _forget_accelerates_state():
    yield
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


@BOTH
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_it_resumes_bit_for_bit_and_ends_at_its_target(method, mixed, train):
    precision = {"bf16": True} if train is in_transformers else {"precision": "bf16-mixed"}
    sparsifier = assert_resumes(train, "saved", options_of(method), **(precision if mixed else {}))
    target = METHODS[method].get("sparsity", 0.5)
    assert sparsifier.stats()["mask/sparsity"] == pytest.approx(target, abs=0.003)
    assert sparsifier.rate_clock(0) == (0, STEPS)
    assert {own["step"] for own in sparsifier.state_dict()["layers"].values()} == {STEPS}


@pytest.mark.parametrize("method", ["magnitude", "gmp", "sparsegpt"])
def test_so_does_lora_whose_checkpoint_lacks_the_base_weights(method):
    options = options_of(method, exclude="lm_head", calibration=[torch.arange(32).view(4, 8)])
    assert_resumes(in_transformers, "saved", options, lora=True)
    assert not Path(f"saved/checkpoint-{SAVED}/model.safetensors").exists()


def test_the_same_trainer_resumes_too():
    from workbench.integrations.transformers import SparsifyCallback

    trainer = hf_trainer("saved", [SparsifyCallback(**options_of("sr_ste"))])
    trainer.train()
    final = {key: own.clone() for key, own in trainer.model.state_dict().items()}
    trainer.train(f"saved/checkpoint-{SAVED}")
    torch.testing.assert_close(trainer.model.state_dict(), final, rtol=0, atol=0)


@BOTH
def test_a_run_directory_opens_and_is_the_same_after_a_resume(train):
    arguments = {"eval_strategy": "steps", "eval_steps": 4} if train is in_transformers else {}
    _, sparsifier = train("saved", options := options_of("gmp", out="runs/own"), **arguments)
    run = wb.load_run("runs/own")
    assert (run.status, run.summary["step"]) == ("finished", STEPS)
    assert run.mask_steps == [row["step"] for row in run.history] == [*range(0, STEPS + 1, 2)]
    assert {"train/loss", "eval/loss", "mask/flip_rate"} <= set(run.history[-1])
    torch.testing.assert_close(run.masks(), sparsifier.masks())
    assert wb.explore(run).figure() is not None and len(wb.compare("runs").table) == 1
    assert wb.runs("runs")[["method", "sparsity"]].values.tolist() == [["gmp", 0.8]]

    def lasting():
        return [
            {k: v for k, v in row.items() if "mask/" in k or "eval/l" in k} for row in run.history
        ]

    before = lasting()
    train("saved", options, resume=True, **arguments)
    assert lasting() == before
    with pytest.raises(wb.InputError, match="already exists"):
        train("saved", options)


def test_a_failure_is_written_down():
    with pytest.raises(ZeroDivisionError):
        in_lightning("saved", options_of("gmp", out="run"), fails_at=3)
    assert wb.load_run("run").summary["error"] == "ZeroDivisionError: on purpose"


def test_a_logger_that_comes_first_gets_the_statistics():
    from transformers import TrainerCallback

    from workbench.integrations.transformers import SparsifyCallback

    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            seen.append(logs.get("mask/sparsity"))

    seen = []
    trainer = hf_trainer("saved", [Logger(), SparsifyCallback(**options_of("gmp"))])
    trainer.train()
    assert seen[0] < seen[-2] == pytest.approx(0.8, abs=0.003)
    assert seen == [row.get("mask/sparsity") for row in trainer.state.log_history]


def test_so_does_lightnings():
    in_lightning("saved", options_of("gmp"))
    with Path("saved/lightning_logs/version_0/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    ours, theirs = ([row for row in rows if row[key]] for key in ("mask/sparsity", "train_loss"))
    assert [row["step"] for row in ours] == [row["step"] for row in theirs]
    assert float(ours[-1]["mask/sparsity"]) == pytest.approx(0.8, abs=0.003)


@BOTH
def test_a_resume_with_other_settings_is_refused(train):
    train("saved", options_of("gmp"))
    with (
        pytest.warns(wb.WorkbenchWarning, match="of method 'gmp'"),
        pytest.raises(wb.InputError, match="masks do not fit"),
    ):
        train("saved", options_of("rigl"), resume=True)


def test_so_is_one_from_a_checkpoint_with_no_masks():
    hf_trainer("saved", []).train()
    with pytest.raises(wb.InputError, match="holds no masks"):
        in_transformers("saved", options_of("gmp"), resume=True)


@BOTH
def test_a_mistyped_argument_is_refused_at_once(train):
    with pytest.raises(wb.InputError, match="Did you mean 'sparsity'"):
        train("saved", {"sparsty": 0.5})


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_two_processes_agree_and_resume(framework):
    launch = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    python(*launch, trainings.__file__, framework, OMP_NUM_THREADS=1)
    for method in ("rigl", "sr_ste"):
        first, second = (torch.load(f"{method}-{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        assert wb.load_run(f"run-{method}").summary["step"] == STEPS


@pytest.mark.parametrize("sparsify_first", [False, True])
def test_accelerate_saves_and_loads_with_no_extra_code(sparsify_first):
    from accelerate import Accelerator

    def train(steps, load):
        torch.manual_seed(load)
        accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
        model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
        parts = model, torch.optim.AdamW(model.parameters(), 0.03)
        parts = parts if sparsify_first else accelerator.prepare(*parts)
        wb.sparsify(*parts, **options_of("rigl"), total_steps=STEPS)
        model, optimizer = accelerator.prepare(*parts) if sparsify_first else parts
        if load:
            accelerator.load_state("saved")
        for step in steps:
            if step == SAVED and not load:
                accelerator.save_state("saved")
            for x in torch.randn(2, 8, 16):
                with accelerator.accumulate(model):
                    accelerator.backward((model(x) - x).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
        return model.state_dict()

    whole = train(range(STEPS), False)
    torch.testing.assert_close(train(range(SAVED, STEPS), True), whole, rtol=0, atol=0)
    assert (whole["0.weight"] == 0).float().mean() > 0.7


def test_fabrics_optimizer_is_unwrapped():
    from lightning import Fabric

    layer, fabric = nn.Linear(8, 8), Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(layer, torch.optim.SGD(layer.parameters(), 0.1))
    wb.sparsify(model, optimizer, "sr_ste")
    fabric.backward(model(torch.randn(4, 8)).sum())
    optimizer.step()
    assert wb.check_mask(layer.weight)

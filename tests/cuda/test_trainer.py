"""Whole runs down the trainer's GPU path."""

import pytest
import torch

import workbench as wb
from tests.processes import TINY


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_run(site, precision, capsys):
    state = site.gpu.generator().get_state()
    options = f"backend={site.backend}", f"trainer.precision={precision}", "trainer.device=auto"
    run = wb.train(*TINY, *options, "trainer.compare_dense=true")
    summary = run.summary
    assert summary["environment"]["precision"] == precision.replace("auto", "bf16")
    assert (
        site.gpu.name == summary["environment"]["gpu"] and site.gpu.name in capsys.readouterr().out
    )
    assert summary["layers"]["blocks.0.mlp.up.weight"]["backend"] == site.backend
    assert summary["metrics"]["speed/step_ms"] > 0 and summary["metrics"]["speed/vs_dense"] > 0
    masked = wb.train(*TINY, *options[1:], "backend=masked")
    losses = [[row["train/loss"] for row in own.history] for own in (run, masked)]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    checkpoint = torch.load(max(run.path.glob("checkpoints/*")), weights_only=True)
    assert checkpoint["model"]["head.weight"].is_cpu and "gpu_random" in checkpoint
    assert torch.equal(site.gpu.generator().get_state(), state)


def test_a_loss_that_is_read_late_still_names_its_own_step(site):
    options = f"backend={site.backend}", "trainer.device=auto"
    quiet = [f"trainer.{what}_every=null" for what in ("log", "eval", "checkpoint")]
    model = FailsInStepThree()
    with pytest.raises(wb.TrainingError, match="stopped at step 3"):
        wb.train(*TINY, *options, *quiet, model=model)
    assert model.steps > 3 and model[1].weight.is_cpu


class FailsInStepThree(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Embedding(256, 16), torch.nn.Linear(16, 256))
        self.steps = 0

    def forward(self, tokens):
        self.steps += self.training
        return super().forward(tokens) * (torch.nan if self.steps == 3 else 1)

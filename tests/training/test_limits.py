"""What is too large, too deep or not a number is refused before it can hang or crash."""

from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.processes import TINY
from tests.training.small import train

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(28))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.width=1000000", "width must be .* to 262144"),
        ("model.depth=100000000", "depth must be .* to 2000"),
        ("model.width=65536 model.depth=1000", "206,158 GB of weights"),
        ("trainer.batch_size=1000000000", "batch_size must be"),
        ("trainer.batch_size=10000000 data.context=65536", r"makes batches of [\d,.]+ GB"),
        ("trainer.steps=10000000000000", "steps must be"),
        ("pattern=1000000000:2:8", "V in pattern .* to 65536"),
        ("pattern=2:4096t", "M in pattern .* to 256"),
        ("pattern=block:4x1000000000 sparsity=0.5", "each side .* to 65536"),
        ("optimizer.lr=inf", "optimizer.lr must be a finite number"),
        ("optimizer.betas=[0.9,nan]", "optimizer.betas must be a finite number"),
    ],
)
def test_options(words, message):
    with pytest.raises(wb.InputError, match=message):
        wb.train(*TINY, *words.split())
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layers: " + "[" * 400 + "]" * 400, "nested more than 32 deep"),
        (CHAIN, "nested more than 32 deep"),
        ("layers: &a [*a]", r"includes itself, through \*a"),
        (BOMB, "over 50,000 values"),
        ("defaults: [mine]", "includes itself"),
    ],
    ids=["deep", "deep by aliases", "alias", "bomb", "defaults"],
)
def test_files(text, message):
    Path("mine/exp").mkdir(parents=True)
    Path("mine/exp/mine.yaml").write_text(text)
    with pytest.raises(wb.InputError, match=message):
        wb.train("--config-dir", "mine", "+exp=mine")
    if "defaults" not in text:
        Path("mine/config.yaml").write_text(text)
        with pytest.raises(wb.InputError, match=message):
            wb.train("resume=mine")


def test_any_model_is_refused_once_its_weights_outgrow_the_machine(monkeypatch):
    monkeypatch.setattr("workbench.training.runtime.limits.total_bytes", lambda: 10**6)
    model = {"_target_": "tests.training.small.Net", "outputs": 10**5}
    with pytest.raises(wb.InputError, match="outputs=100000, its weights take over"):
        train(model=model)


def test_running_out_of_memory_is_one_line_with_the_sizes():
    with pytest.raises(wb.TrainingError) as caught:
        train(out="run", callbacks=lambda event: torch.empty(2**50))
    assert str(caught.value).startswith(
        f"out of memory for {2**52} bytes more, with trainer.batch_size=8, trainer.accumulate=1"
    )
    assert "\n" not in str(caught.value) and wb.load_run("run").status == "failed"

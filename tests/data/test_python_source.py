from pathlib import Path

import pytest
import torch

import workbench as wb
from workbench.data import PythonSource


def test_targets_are_the_next_bytes():
    data = PythonSource(context=32)
    inputs, targets = data.training_batch(3, 64, seed=0)
    assert inputs.shape == (64, 32) and torch.equal(inputs[:, 1:], targets[:, :-1])
    assert b"self" in bytes(inputs.flatten().tolist())
    assert torch.equal(data.training_batch(3, 64, seed=0)[0], inputs)
    assert not torch.equal(data.training_batch(4, 64, seed=0)[0], inputs)


def test_the_splits_share_no_file():
    for letter in "abcd":
        Path(f"{letter}.py").write_text(letter * 40)
    data = PythonSource(context=8, root=".")
    batches = [data.training_batch(0, 200, 0), *data.batches("eval", 9), *data.batches("test", 9)]
    letters = [bytes(torch.cat(batch).unique().tolist()) for batch in batches]
    assert letters == [b"ad", b"b", b"c"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"root": "."}, "holds 0 .py files"), ({"context": 10**9}, "context must be less than")],
)
def test_too_little_text(options, message):
    with pytest.raises(wb.InputError, match=message):
        PythonSource(**options)

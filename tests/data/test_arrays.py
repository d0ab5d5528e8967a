from pathlib import Path

import numpy as np
import pytest
import torch

from tests.data.own_files import QUICK, write_arrays
from workbench import InputError, WorkbenchWarning, train
from workbench.data import Arrays, Datasets

X, Y = np.arange(40.0).reshape(20, 2), np.arange(20)


def source(options=None, **arrays):
    np.savez("a.npz", **arrays)
    return Arrays("a.npz", **(options or {}))


@pytest.mark.parametrize(
    ("options", "arrays"),
    [
        ({}, {"x": X, "y": Y}),
        ({}, {"X": np.asfortranarray(X, ">i2"), "labels": Y[:, None].astype(np.uint8)}),
        ({"inputs": "a", "targets": "b"}, {"a": X, "b": Y, "x": Y}),
    ],
)
def test_each_row_is_in_one_split(options, arrays):
    data = source(options, **arrays)
    parts = [data.training_batch(0, 16, 0), *data.batches("eval", 9), *data.batches("test", 9)]
    x, y = map(torch.cat, zip(*parts, strict=True))
    assert sorted(y.tolist()) == list(range(20)) and y.dtype == torch.int64
    torch.testing.assert_close(x, torch.tensor(X).float()[y])
    assert data.sizes == {"in_features": 2, "classes": 20}


def test_a_given_test_split_is_kept_whole():
    data = source(x_train=X[:15], y_train=Y[:15], test_images=X[15:], test_labels=Y[15:])
    assert next(data.batches("test", 9))[1].tolist() == [15, 16, 17, 18, 19]
    assert next(data.batches("eval", 9))[1].max() < 15


@pytest.mark.parametrize(
    ("shape", "channels_first"),
    [((5, 6), lambda x: x[:, None]), ((5, 6, 3), lambda x: x.permute(0, 3, 1, 2))],
)
def test_bytes_are_images(shape, channels_first):
    images = torch.randint(256, (20, *shape), dtype=torch.uint8)
    x, y = source(x=images.numpy(), y=Y).training_batch(0, 4, 0)
    assert torch.equal(x, channels_first(images[y]) / 255)


def test_float_images_get_their_channels_first():
    images = torch.rand(20, 8, 8, 3)
    x, y = source({"move_channels": True}, x=images.numpy(), y=Y).training_batch(0, 4, 0)
    assert torch.equal(x, images[y].permute(0, 3, 1, 2))
    words = ("data=npz", "data.root=a.npz", "model=cnn", "task=classification", "method=dense")
    assert train(*words, "trainer.steps=1", *QUICK).summary["sizes"]["channels"] == 3
    assert Arrays("a.npz", move_channels=False).sizes["channels"] == 8


def test_channels_that_stay_last_are_announced():
    """A stored config with no `move_channels` must go on reading what it was trained on."""
    images = torch.rand(20, 8, 8, 3)
    with pytest.warns(WorkbenchWarning, match="read as 8 channels"):
        x, y = source(x=images.numpy(), y=Y).training_batch(0, 4, 0)
    assert torch.equal(x, images[y])
    with pytest.warns(WorkbenchWarning, match="takes for 8 channels"):
        Datasets(torch.utils.data.TensorDataset(images, torch.tensor(Y)))


@pytest.mark.parametrize("y", [Y % 2 * 1.0, np.eye(2)[Y % 2], np.eye(2, dtype=int)[Y % 2]])
def test_labels_as_floats_or_one_hot_are_refused_with_the_remedy(y):
    np.savez("a.npz", x=X, y=y)
    with pytest.raises(InputError, match=r"y.astype\(int\) .* y.argmax\(-1\)"):
        train("data=npz", "data.root=a.npz", "model=mlp", "task=classification", *QUICK)


def test_arrays_of_a_split_that_is_not_recognised_are_announced():
    with pytest.warns(WorkbenchWarning, match="left out Xtest, ytest"):
        source(x=X, y=Y, Xtest=X, ytest=Y, names=Y)


def test_indices_stay_integers():
    data = source({"indices": True}, x=X.astype(int), y=X.astype(int) + 1)
    assert data.training_batch(0, 1, 0)[0].dtype == torch.int64
    assert (data.sizes["vocab_size"], data.sizes["context"]) == (41, 2)


def test_float_targets_train_a_regression():
    x = np.random.default_rng(0).normal(size=(200, 8))
    np.savez("a.npz", x=x, y=x[:, 0] - x[:, 1])  # of variance 2
    words = ("data=npz", "data.root=a.npz", "model=mlp", "model.hidden=[32]", "task=regression")
    run = train(*words, "trainer.steps=60", "optimizer.lr=0.03", *QUICK)
    assert run.summary["metrics"]["test/mse"] < 0.2


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": X, "arr_1": Y}, "the arrays are arr_0, arr_1. data.inputs and data.targets"),
        ({"x": X, "y": Y, "x_val": X}, "val needs one array of inputs and one of targets"),
        ({"x": X, "y": Y[1:]}, "x has 20 rows, and y 19"),
        ({"x": np.where(X == 7, np.nan, X), "y": Y}, r"x\[3\] holds a NaN"),
        ({"x": X, "y": Y - 1}, "y holds -1"),
        ({"x": X, "y": Y.astype(str)}, "y must hold numbers"),
        ({"x": X, "y": Y.astype(object)}, "cannot read a.npz as arrays of numbers"),
        ({"x": X, "y": Y, "x_test": X[:, :1], "y_test": Y}, r"x_test has samples .* \(1,\)"),
    ],
)
def test_what_is_refused(arrays, message):
    with pytest.raises(InputError, match=message):
        source(**arrays)


def test_a_truncated_file_is_named():
    path = Path(write_arrays("a"))
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="a.npz is damaged"):
        Arrays("a.npz")

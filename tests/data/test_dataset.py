import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from workbench import InputError, WorkbenchWarning
from workbench.data import Datasets, PythonSource
from workbench.data._dataset import as_source


def numbered(count, first=0):
    return TensorDataset(torch.zeros(count, 3, 2, 2), torch.arange(first, first + count))


def targets(source, split):
    return [target for _, own in source.batches(split, 3) for target in own.tolist()]


class Noisy:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.tensor([torch.rand(()), np.random.rand(), random.random()]), index


class Stream(IterableDataset):
    def __len__(self):
        return 9

    def __iter__(self):
        return iter(numbered(9))


def test_a_source_is_left_as_it_is():
    source = PythonSource()
    assert as_source(source) is source


def test_the_splits_share_no_sample_and_an_epoch_takes_each_once():
    source = as_source(numbered(50))
    epoch = [n for step in range(5) for n in source.training_batch(step, 8, 3)[1].tolist()]
    validation, test = targets(source, "eval"), targets(source, "test")
    assert (len(validation), len(test)) == (5, 5)
    assert sorted(epoch + validation + test) == list(range(50))
    assert targets(as_source(numbered(50), seed=1), "test") != test
    assert source.sizes == {"in_features": 12, "channels": 3, "classes": 50}


def test_validation_comes_out_of_train_and_never_out_of_test():
    source = Datasets(numbered(20), test=numbered(4, first=100))
    assert targets(source, "test") == [100, 101, 102, 103]
    trained = source.training_batch(0, 18, 0)[1].tolist()
    assert sorted(trained + targets(source, "eval")) == list(range(20))


def global_state():
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))


def test_random_augmentation_depends_on_the_step_alone():
    source, before = as_source(Noisy()), global_state()
    first = source.training_batch(2, 16, 0)[0]
    validation = next(source.batches("eval", 2))[0]
    assert global_state() == before
    assert not torch.equal(Noisy()[0][0], Noisy()[0][0])  # which moves all three generators on
    assert torch.equal(source.training_batch(2, 16, 0)[0], first)
    assert torch.equal(torch.cat([x for x, _ in source.batches("eval", 1)]), validation)
    both = torch.cat([first, source.training_batch(3, 16, 0)[0]])
    assert [len(column.unique()) for column in both.T] == [32, 32, 32]


def test_a_dataset_with_a_generator_of_its_own_is_reported():
    class Private(Noisy):
        generator = np.random.default_rng(0)

        def __getitem__(self, index):
            return self.generator.random(2), index

    with pytest.warns(WorkbenchWarning, match="cannot be repeated or resumed exactly"):
        as_source(Private())


ONE, TWO = np.ones(2), torch.ones(1, 2)


@pytest.mark.parametrize(
    ("item", "batch"),
    [
        ((ONE, 0.5), (TWO, torch.tensor([0.5]))),
        (({"a": ONE}, np.int32(3)), ({"a": TWO}, torch.tensor([3]))),
        (((ONE, 2 * ONE), 3), ((TWO, 2 * TWO), torch.tensor([3]))),
        ((ONE, 2 * ONE, 3), ((TWO, 2 * TWO), torch.tensor([3]))),
    ],
)
def test_the_forms_of_an_item(item, batch):
    found = as_source([item] * 5).training_batch(0, 1, 0)
    torch.testing.assert_close(found, batch)
    assert type(found[0]) is type(batch[0])


def test_collate_makes_the_batch():
    def pad(items):
        x = torch.nn.utils.rnn.pad_sequence([item["x"] for item in items], batch_first=True)
        return x, x.sum(1)

    rows = [{"x": torch.ones(n)} for n in (1, 2, 3)]
    x, y = next(Datasets(rows, validation=rows[:2], collate=pad).batches("eval", 2))
    assert (x.tolist(), y.tolist()) == ([[1, 0], [1, 1]], [1, 2])


@pytest.mark.parametrize(
    ("thing", "message"),
    [
        (DataLoader(numbered(9)), "not a DataLoader. For a DataLoader, give its .dataset"),
        (Stream(), "must be a map-style torch Dataset"),
        ((TWO, TWO), "not a tuple of 2"),
        ([], "is an empty list"),
        (numbered(2), "2 samples leave none for training"),
        ([{"x": ONE}] * 5, r"must be \(inputs, target\), not a dict"),
        ([(ONE, "cat")] * 5, "holds a str, which is not a tensor or a number"),
        ([(np.ones(n + 1), 0) for n in range(5)], "do not stack into a batch"),
    ],
)
def test_what_is_refused(thing, message):
    with pytest.raises(InputError, match=message):
        as_source(thing).training_batch(0, 3, 0)


def test_one_dataset_cannot_serve_for_validation_and_test():
    held = numbered(3)
    with pytest.raises(InputError, match="must be different Datasets"):
        Datasets(numbered(9), held, held)

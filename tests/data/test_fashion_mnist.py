import functools
import gzip
import hashlib
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench as wb
from tests.data.idx_files import idx, write_fashion
from tests.servers import serving
from workbench.data import FashionMNIST, _fashion_mnist

LABELS = "train-labels-idx1-ubyte.gz"


def numbers(images):
    """Which image each is, from the serial number in its last pixel."""
    return (images[:, 0, 27, 27] * 90.0 + 72.9).round().long()


def test_an_epoch_visits_each_training_image_once_and_no_other():
    data = FashionMNIST(write_fashion("data"))
    batches = [data.training_batch(step, 20, seed=0) for step in range(11)]
    images, labels = map(torch.cat, zip(*batches, strict=True))
    first, second = numbers(images).chunk(2)
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(110))
    assert not torch.equal(first, second) and torch.equal(numbers(images) % 10, labels)
    assert not torch.equal(data.training_batch(0, 20, seed=1)[1], labels[:20])
    held_out = torch.cat([numbers(images) for images, _ in data.batches("eval", 3)])
    assert held_out.tolist() == list(range(110, 120))


def test_unzipped_files_in_torchvisions_layout():
    for path in write_fashion("data/FashionMNIST/raw").glob("*.gz"):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    assert len(next(FashionMNIST("data").batches("test", 99))[1]) == 20


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), f"has no {LABELS}"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), f"{LABELS} is damaged"),
        (lambda path: path.write_bytes(b""), f"{LABELS} is damaged"),
        (lambda path: path.write_text("<html>Not found</html>"), f"{LABELS} is damaged"),
        (lambda path: path.write_bytes(idx(np.zeros(120, "u1"))[:-1]), "declares 120 bytes"),
        (lambda path: path.write_bytes(idx(np.zeros(7, "u1"))), "7 labels"),
        (lambda path: path.write_bytes(idx(np.full(120, 10, "u1"))), "holds label 10"),
    ],
)
def test_damage_is_named(damage, message):
    damage(write_fashion("data") / LABELS)
    with pytest.raises(wb.InputError, match=message):
        FashionMNIST("data")


@pytest.fixture
def mirror(monkeypatch):
    """No system copy and an empty cache; the download comes from the folder that this yields."""
    folder = write_fashion("mirror")
    sums = {path.stem: hashlib.md5(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    monkeypatch.setenv("WORKBENCH_CACHE", "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(_fashion_mnist, "SYSTEM_COPY", Path("system"))
    monkeypatch.setattr(_fashion_mnist, "MD5", sums)
    with serving(functools.partial(SimpleHTTPRequestHandler, directory=folder)) as url:
        monkeypatch.setattr(_fashion_mnist, "URL", url)
        yield folder


def test_it_downloads_only_what_the_cache_lacks(mirror, capsys):
    FashionMNIST()
    Path("cache/fashion-mnist", LABELS).write_bytes(b"cut short")
    FashionMNIST()
    assert capsys.readouterr().err.count("downloading") == 5


def test_the_systems_copy_comes_before_a_download(mirror):
    write_fashion("system", test=7)
    assert len(next(FashionMNIST().batches("test", 99))[1]) == 7
    assert not Path("cache").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [(Path.unlink, "404.*Set data.root"), (lambda path: path.write_text("?"), "checksum")],
)
def test_a_bad_download_is_not_kept(mirror, damage, message):
    damage(mirror / LABELS)
    with pytest.raises(wb.InputError, match=message):
        FashionMNIST()
    assert not Path("cache/fashion-mnist", LABELS).exists()

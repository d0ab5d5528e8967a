"""Fashion-MNIST, by Zalando Research (Xiao, Rasul and Vollgraf 2017), under the MIT licence."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from workbench import _paths
from workbench._errors import InputError, require_type
from workbench.data._download import download
from workbench.data._idx import read_idx
from workbench.data._source import Batch, Split

SYSTEM_COPY = Path("/usr/share/datasets/fashion-mnist")
URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
# Of the gzipped files, as the authors publish them.
MD5 = {
    "train-images-idx3-ubyte": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte": "bb300cfdad3c16e7a12a480ee83cd310",
}
_CLASSES, _SIDE = 10, 28
_MEAN, _DEVIATION = 72.9, 90.0  # of the training pixels
_VALIDATION_SHARE = 12  # the last 5,000 of 60,000


class FashionMNIST:
    """From the folder `root` if given, else the system's copy, else a download into the cache."""

    task = "classification"

    def __init__(self, root: str | None = None) -> None:
        require_type("root", root, str | Path | None, "the path of a folder")
        folder = Path(root).expanduser() if root else _default_folder()
        images, labels = _read_pair(folder, "train", least=2)
        held_out = max(1, len(labels) // _VALIDATION_SHARE)
        self._splits = {
            "train": (images[:-held_out], labels[:-held_out]),
            "eval": (images[-held_out:], labels[-held_out:]),
            "test": _read_pair(folder, "t10k", least=1),
        }
        self.sizes: Mapping[str, int] = {"in_features": _SIDE * _SIDE, "classes": _CLASSES}

    def training_batch(self, step: int, batch_size: int, seed: int) -> Batch:
        """Shuffled epochs laid end to end, so every batch is full."""
        images, labels = self._splits["train"]
        epochs, places = np.divmod(
            np.arange(step * batch_size, (step + 1) * batch_size), len(labels)
        )
        parts = [
            _order(len(labels), seed, e)[places[epochs == e]] for e in np.unique(epochs).tolist()
        ]
        chosen = torch.from_numpy(np.concatenate(parts))
        return _normalise(images.index_select(0, chosen)), labels[chosen]

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        images, labels = self._splits[split]
        return zip(map(_normalise, images.split(batch_size)), labels.split(batch_size), strict=True)


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def _normalise(images: Tensor) -> Tensor:
    """(batch, 28, 28) bytes to (batch, 1, 28, 28) floats."""
    return images[:, None].float().sub_(_MEAN).div_(_DEVIATION)


def _default_folder() -> Path:
    if SYSTEM_COPY.is_dir():
        return SYSTEM_COPY
    folder = _paths.cache() / "fashion-mnist"
    try:
        for name, md5 in MD5.items():
            download(f"{URL}/{name}.gz", md5, folder / f"{name}.gz")
    except InputError as error:
        raise InputError(
            f"{error} Set data.root to a folder that holds Fashion-MNIST's four files, "
            "or install Debian's dataset-fashion-mnist."
        ) from None
    return folder


def _find(folder: Path, name: str) -> Path:
    if not folder.is_dir():
        raise InputError(f"root {folder} is not a folder. Unset it to use the usual copy.")
    for place in (folder, folder / "raw", folder / "FashionMNIST" / "raw"):  # torchvision's layout
        for path in (place / f"{name}.gz", place / name):
            if path.is_file():
                return path
    raise InputError(f"{folder} has no {name}.gz, one of Fashion-MNIST's four files.")


def _read_pair(folder: Path, prefix: str, least: int) -> Batch:
    image_file = _find(folder, f"{prefix}-images-idx3-ubyte")
    label_file = _find(folder, f"{prefix}-labels-idx1-ubyte")
    images, labels = read_idx(image_file, 3), read_idx(label_file, 1)
    if images.shape != (len(labels), _SIDE, _SIDE) or len(labels) < least:
        raise InputError(
            f"{image_file} has shape {images.shape}, and {label_file.name} {len(labels)} labels. "
            f"Expected a {_SIDE}x{_SIDE} image for each label, and at least {least}."
        )
    if labels.max() >= _CLASSES:
        raise InputError(f"{label_file} holds label {labels.max()}; there are {_CLASSES} classes.")
    return torch.from_numpy(images), torch.from_numpy(labels).long()

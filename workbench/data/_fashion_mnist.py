"""Fashion-MNIST, by Zalando Research (Xiao, Rasul and Vollgraf 2017), under the MIT licence."""

from pathlib import Path

import torch

from workbench import _paths
from workbench._errors import InputError, require_type
from workbench.data._download import download
from workbench.data._idx import read_idx
from workbench.data._images import Images
from workbench.data._source import Batch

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


class FashionMNIST(Images):
    """From the folder `root` if given, else the system's copy, else a download into the cache."""

    def __init__(self, root: str | None = None) -> None:
        require_type("root", root, str | Path | None, "the path of a folder")
        folder = Path(root).expanduser() if root else _default_folder()
        train, test = _read_pair(folder, "train", least=2), _read_pair(folder, "t10k", least=1)
        super().__init__(train, test, _CLASSES, _VALIDATION_SHARE, [_MEAN], [_DEVIATION])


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
    return torch.from_numpy(images)[:, None], torch.from_numpy(labels).long()

"""Reads an image file as it would be shown, or says that it is damaged."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from workbench import _paths
from workbench._errors import InputError, say

if TYPE_CHECKING:
    from PIL import Image

# Pillow needs a plug-in for HEIC. Without one such a photo is refused, and not passed over.
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".avif", ".heic"),
)
_SIXTEEN_TO_EIGHT_BITS = 257
_MOST_NAMED = 10


def read_image(path: Path) -> "Image.Image":
    """Upright and in RGB, on white where it is transparent."""
    # Imported here, since the models and the benchmark must load where there is only torch.
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode in ("I", "F"):
            raise ValueError("its pixels have 32 bits, and so no known range")
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) // _SIXTEEN_TO_EIGHT_BITS).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except Exception as error:  # each of Pillow's decoders has errors of its own
        cause = "it is in no known format" if "cannot identify" in str(error) else error
        raise InputError(f"cannot read the image {path}: {cause}.") from None


def require_readable(paths: Sequence[Path]) -> None:
    """So that no run dies of an image hours in. The cache remembers a set of files that passed."""
    state = hashlib.sha256()
    for path in paths:
        with suppress(OSError):  # a dead link, which read_image names
            state.update(repr((path.stat().st_size, path.stat().st_mtime_ns)).encode())
        state.update(bytes(path.absolute()))
    passed = _paths.cache() / "images" / state.hexdigest()
    if passed.exists():
        return
    say(f"checking {len(paths)} images")
    faults = []
    for path in paths:
        try:
            read_image(path)
        except InputError as error:
            faults.append(str(error))
    if faults:
        count = f"Replace or remove what is damaged: {len(faults)} of {len(paths)} images."
        raise InputError("\n".join([*faults[:_MOST_NAMED], count]))
    with suppress(OSError):  # with a read-only cache they are checked each time
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()

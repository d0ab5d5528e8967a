import gzip

import pytest
import torch

from tests.data.idx_files import write_fashion
from workbench import InputError
from workbench.data import MNIST


@pytest.mark.parametrize("unpacked", [False, True])
def test_the_four_files_are_read(unpacked):
    folder = write_fashion("data/MNIST/raw")
    for path in list(folder.iterdir()) if unpacked else []:
        name = path.stem.replace("-idx", ".idx").upper()
        path.with_name(name).write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    source = MNIST("data")
    for split, numbers in (("eval", torch.arange(110, 120)), ("test", torch.arange(20))):
        x, y = next(source.batches(split, 99))
        pixels = 255 * (0.3081 * x + 0.1307)  # the usual mean and deviation
        assert torch.equal(pixels[:, 0, 27, 27].round().long(), numbers)
        assert torch.equal(y, numbers % 10)


def test_a_missing_file_is_named():
    (write_fashion("data") / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(InputError, match="no t10k-labels-idx1-ubyte.gz, one of MNIST's four"):
        MNIST("data")

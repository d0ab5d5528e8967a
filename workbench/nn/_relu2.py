"""Squared ReLU, whose outputs are mostly zero and so lose little to 2:4. Haziza et al. 2025."""

import torch
from torch import Tensor

from workbench import backends
from workbench.patterns import NM


def squared_relu(x: Tensor, keep_2_of_4: bool = False) -> Tensor:
    """The groups run along the features, so that no token depends on another."""
    positive = x.relu()
    if keep_2_of_4:
        positive = torch.where(_largest_2_of_4(positive.detach()), positive, 0)
    return positive.square()


@torch.library.custom_op("workbench::largest_2_of_4", mutates_args=())
def _largest_2_of_4(x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return backends.resolve("auto", x.device).choose(rows, NM(2, 4)).view(x.shape)


_largest_2_of_4.register_fake(lambda x: x.new_empty(x.shape, dtype=torch.bool))

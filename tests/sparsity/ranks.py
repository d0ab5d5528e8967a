"""What each of test_shards.py's two processes runs: python ranks.py RANK."""

import datetime
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import workbench as wb
from tests.oracles import mlp, train


def run(wrap, x, method, pattern="2:4t", **options):
    torch.manual_seed(0)
    model = mlp(16, 10, 6)  # each rank's 5 rows cut through a tile
    wrapped = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
    if method in ("step", "ast"):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    sparsifier = wb.sparsify(
        model, optimizer, method, pattern, backend="cpu", total_steps=5, **options
    )
    first = sparsifier.masks()
    train(wrapped, optimizer, 4, x)
    sparsifier.load_state_dict(sparsifier.state_dict())
    train(wrapped, optimizer, 1, x)
    results = {"masks": sparsifier.masks(), "latent": sparsifier.latent()}
    assert (first["0.weight"] != results["masks"]["0.weight"]).any() == (method != "magnitude")
    results["stats"] = {key: torch.tensor(value) for key, value in sparsifier.stats().items()}
    state = sparsifier.finalize().state_dict()
    assert not any("Sparse" in cls.__name__ for m in model for cls in type(m).__mro__)
    return results, {k: getattr(t, "full_tensor", t.clone)() for k, t in state.items()}


def shard_each_layer(model):
    for layer in model[::2]:
        fully_shard(layer)
    return fully_shard(model)


def wrong_order(x):
    model = mlp(16, 10, 6)
    wb.sparsify(model, torch.optim.SGD(model.parameters()), "ste")
    fully_shard(model)
    with pytest.raises(wb.TrainingError, match="fully_shard.* first, then sparsify"):
        train(model, torch.optim.SGD(model.parameters()), 1, x)


if __name__ == "__main__":
    rank, limit = int(sys.argv[1]), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", Path("rendezvous").absolute().as_uri(), limit, 2, rank)
    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(1))
    ranked = {"pattern": "unstructured", "sparsity": 0.6, "allocation": "global"}
    for method, options in (
        *((method, {}) for method in ("magnitude", wb.methods.SRSTE(0.1), "step", "ast")),
        *((method, {"pattern": "2:4"}) for method in ("s_ste", "bi_mask")),
        *((method, ranked) for method in ("rigl", "set", wb.methods.IMP(rate=0.5))),
        *((method, ranked) for method in ("granet", "mest", "cht", "top_kast", "movement")),
        ("gmp", ranked | {"allocation": "lamp"}),
        (wb.methods.STR(-2.5), {"pattern": "unstructured"}),
    ):
        alone = run(lambda model: model, x, method, **options)
        for wrap in (fully_shard, shard_each_layer, DistributedDataParallel):
            torch.testing.assert_close(run(wrap, x.chunk(2)[rank], method, **options), alone)
    wrong_order(x)
    dist.destroy_process_group()
    print("agrees")

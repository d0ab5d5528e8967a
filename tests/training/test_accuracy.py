import pytest

import workbench as wb

pytestmark = pytest.mark.accuracy


def trained(name, *overrides):
    quiet = "wandb.mode=disabled", "trainer.compare_dense=false"
    return wb.train(f"+exp=fashion_{name}", *quiet, *overrides).summary["metrics"]


def test_2to4_comes_close_to_dense_on_fashion_mnist():
    dense = trained("dense", "trainer.precision=fp32")
    assert dense["test/accuracy"] >= 0.885
    # The kernels are named in bf16, where `auto` might have gone dense.
    for overrides in (["trainer.precision=fp32"], ["trainer.precision=bf16", "backend=cpu"]):
        sparse = trained("2to4", *overrides)
        assert sparse["test/accuracy"] >= dense["test/accuracy"] - 0.006
        assert sparse["mask/sparsity"] >= 0.5

import pytest

import workbench as wb


@pytest.mark.accuracy
def test_2to4_comes_close_to_dense_on_fashion_mnist():
    runs = [wb.train(f"+exp=fashion_{name}", "wandb.mode=disabled") for name in ("dense", "2to4")]
    dense, sparse = (run.summary["metrics"] for run in runs)
    assert dense["test/accuracy"] >= 0.885
    assert sparse["test/accuracy"] >= dense["test/accuracy"] - 0.006
    assert sparse["mask/sparsity"] >= 0.5

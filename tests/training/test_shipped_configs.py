from pathlib import Path

import pytest

from tests.data.idx_files import write_fashion
from tests.data.test_cifar10 import write as write_cifar
from tests.processes import CHECKOUT
from workbench.training.config import compose_job, parse_request
from workbench.training.launch import check

SHIPPED = sorted(path.relative_to(CHECKOUT / "conf") for path in CHECKOUT.glob("conf/*/*.yaml"))
FOR_IMAGES = ("fashion", "mlp", "classification", "cnn", "resnet", "cifar10")


@pytest.mark.parametrize("path", SHIPPED, ids=str)
def test_every_shipped_config_builds(path):
    words = [f"{'+' * (path.parent.name == 'exp')}{path.parent}={path.stem}"]
    if path.stem.startswith(FOR_IMAGES):
        base = "fashion_cnn" if path.stem == "cifar10" else "fashion_dense"
        words += [] if path.parent.name == "exp" else [f"+exp={base}"]
        write = write_cifar if path.stem == "cifar10" else write_fashion
        words += [f"data.root='{write('data')}'"]
        words += ["exclude=stem"] if path.stem in ("cnn", "resnet") else []
    else:
        words += ["model.width=16", "data.context=8", "trainer.steps=20", "pattern=2:4"]
    if path.stem == "srigl":
        words += ["pattern=fan_in", "sparsity=0.9"]
    config = compose_job(parse_request([]), words)
    check(config)
    assert config == compose_job(parse_request([]), words)
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", [path.stem for path in SHIPPED if path.parent.name == "exp"])
def test_no_experiment_leaks_options_into_another_method(name):
    config = compose_job(parse_request([]), [f"+exp={name}", "method=magnitude"])
    assert config["method"] == {"_target_": "workbench.methods.Magnitude", "score": "magnitude"}

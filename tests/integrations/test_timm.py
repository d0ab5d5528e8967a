"""The real timm. It needs torchvision, so `make frameworks-check` runs this apart."""

import pytest
import torch

import workbench as wb
from tests.data.own_files import QUICK, write_images
from workbench.export import _export

pytestmark = pytest.mark.timm


def test_pretrained_weights_load_under_each_kind_of_name():
    import timm

    stock = timm.create_model("resnet18.a1_in1k", pretrained=True)
    timm.models.save_for_hf(stock, "saved", safe_serialization=True)
    for name in ("resnet18.a1_in1k", "timm/resnet18.a1_in1k", "./saved"):
        ours = wb.models.timm_model(name, channels=3, classes=1000)
        torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("resnet10t", ["exclude=[conv1,fc]", "method=sr_ste"]),
        ("test_vit", ["exclude=[patch_embed,head]", "method=wanda", "+model.img_size=32"]),
    ],
)
def test_a_model_is_pruned_trained_and_exported(name, words, monkeypatch):
    import timm

    monkeypatch.setenv("WORKBENCH_CACHE", "cache")
    data = "data=image_folder", f"data.root={write_images('pets')}", "data.size=32"
    model = "model=timm", f"model.name={name}", "model.pretrained=false", "task=classification"
    run = wb.train(*data, *model, *words, *QUICK, "pattern=2:4", "trainer.steps=3")
    _export([str(run.path)])
    stock = timm.create_model(name, num_classes=2, **{"img_size": 32} if "vit" in name else {})
    stock.load_state_dict(torch.load(run.path / "export/state_dict.pt"))
    assert len(run.masks()) > 5
    assert all(wb.check_mask(stock.get_parameter(own)) for own in run.masks())

import sys
from pathlib import Path

import pytest

from tests.models.timm_stand_in import stand_in
from workbench import InputError
from workbench.models import timm_model


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("resnet18.a1_in1k", "resnet18.a1_in1k"),
        ("timm/resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k"),
        ("hf-hub:timm/resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k"),
        ("saved/model", "local-dir:{here}/saved/model"),
    ],
)
def test_what_timm_is_asked_for(name, source, monkeypatch):
    Path("saved/model").mkdir(parents=True)
    monkeypatch.setitem(sys.modules, "timm", timm := stand_in())
    timm_model(name, channels=1, classes=7, drop_rate=0.1)
    options = {"pretrained": True, "in_chans": 1, "num_classes": 7, "drop_rate": 0.1}
    assert timm.calls == [(source.format(here=Path.cwd()), options)]


def test_without_timm_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r'needs timm.*pip install ".\[timm\]"'):
        timm_model("resnet18", 3, 10)

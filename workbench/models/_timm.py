"""The image models of timm (Wightman 2019), as they are."""

from pathlib import Path
from typing import Any

from torch import nn

from workbench._errors import require_type
from workbench.data._hub import loading, located


def timm_model(
    name: str, channels: int, classes: int, pretrained: bool = True, **options: Any
) -> nn.Module:
    """`name` is one of timm's, a model on the hub, or a folder. `options` go to `create_model`.

    timm fits the first layer to `channels`, and makes a new last one if `classes` differs.
    """
    require_type("pretrained", pretrained, bool, "true or false")
    place = located("name", name)
    if Path(place).is_dir():
        source = f"local-dir:{place}"
    else:
        source = f"hf-hub:{place}" if "/" in place and ":" not in place else place
    with loading("model", place, extra="timm"):
        import timm

        return timm.create_model(
            source, pretrained=pretrained, in_chans=channels, num_classes=classes, **options
        )

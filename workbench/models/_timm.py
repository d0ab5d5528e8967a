"""The image models of timm (Wightman 2019), as they are."""

from pathlib import Path
from typing import Any

from torch import nn

from workbench._errors import require_type
from workbench.data._hub import loading, located


def timm_model(
    name: str, channels: int, classes: int, pretrained: bool = True, **options: Any
) -> nn.Module:
    """Loads an image model from timm. Needs the `timm` extra.

    Args:
        name: One of timm's names, a model on the hub, or a folder.
        channels: The channels of an input image. timm fits the first layer to them.
        classes: The number of outputs. timm makes a new last layer if the model's differs.
        pretrained: Whether to load its weights. If not, they are random.
        **options: Passed to `timm.create_model`.

    Example:
        >>> model = wb.models.timm_model("resnet18.a1_in1k", 3, 10)  # doctest: +SKIP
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

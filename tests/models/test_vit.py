import pytest
import torch
from torch import nn

from workbench import InputError
from workbench.models import ViT

STOCK = {
    "self_attn.in_proj_weight": "attention.qkv.weight",
    "self_attn.out_proj.weight": "attention.out.weight",
    "linear1.weight": "mlp.up.weight",
    "linear2.weight": "mlp.down.weight",
    "norm1.weight": "attention_norm.weight",
    "norm2.weight": "mlp_norm.weight",
}


def test_the_vit_is_a_strided_convolution_and_a_stock_encoder():
    model = ViT(3 * 4 * 6, channels=3, classes=5, patch=2, width=8, depth=1, heads=2).double()
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.5)
    layer = nn.TransformerEncoderLayer(
        8, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True, bias=False
    ).double()
    layer.load_state_dict({k: model.blocks[0].get_parameter(own) for k, own in STOCK.items()})
    x = torch.randn(2, 3, 4, 6).double()
    patches = nn.functional.conv2d(x, model.embed.weight.view(8, 3, 2, 2), model.embed.bias, 2)
    encoded = layer(patches.flatten(2).mT + model.positions.weight)
    torch.testing.assert_close(model(x), model.head(model.norm(encoded).mean(1)))


def test_a_patch_must_divide_the_image():
    with pytest.raises(InputError, match="patch 4 does not divide images of 8x6"):
        ViT(48, 1, 2)(torch.zeros(1, 1, 8, 6))

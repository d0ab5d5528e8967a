"""Random convolutions of small integers, and what stock torch makes of them in float64."""

import copy
import warnings

import torch
from torch import nn

import workbench as wb
from tests.oracles import integers


def as_integers(layer, most=3):
    """With no zero among them, so that the mask alone decides what is pruned."""
    for parameter in layer.parameters():
        parameter.data.copy_(integers(*parameter.shape, most=most))
        parameter.data.masked_fill_(parameter == 0, 1)
    return layer


def random_convolution(rng, least_channels=1, most=3):
    """A layer and an input that stock torch accepts."""
    while True:
        axes, transposed, groups = rng.randint(1, 3), rng.random() < 0.4, rng.choice([1, 1, 2, 3])

        def each(low, high, axes=axes):
            return tuple(rng.randint(low, high) for _ in range(axes))

        options = {
            "stride": each(1, rng.choice([1, 2, 4])),
            "dilation": each(1, rng.choice([1, 3])),
        }
        options |= {"padding": each(0, 3), "groups": groups, "bias": rng.random() < 0.5}
        if transposed:
            limits = zip(options["stride"], options["dilation"], strict=True)
            options["output_padding"] = tuple(rng.randrange(max(pair)) for pair in limits)
        else:
            options["padding_mode"] = rng.choice(
                ["zeros", "zeros", "reflect", "replicate", "circular"]
            )
            if rng.random() < 0.3:
                options |= {"padding": rng.choice(["same", "valid"]), "stride": 1}
        channels = [groups * rng.randint(max(2, least_channels), 9) for _ in range(2)]
        cls = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")
        layer = as_integers(cls(*channels, each(1, 3), **options), most)
        batch = rng.choice([(), (1,), (3,)])
        x = integers(*batch, channels[0], *each(1, (40, 12, 6)[axes - 1]), most=most)
        if batch and rng.random() < 0.3:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        try:
            with warnings.catch_warnings(action="ignore"):
                if layer(x).numel():
                    return layer, x
        except RuntimeError:
            continue


def assert_like_stock(layer, x, **options):
    """Output and gradients, as training sees them and whole. Returns the layer's record."""
    stock = copy.deepcopy(layer).to("cpu", torch.float64)
    sparsifier = wb.sparsify(layer, **options)
    mask = sparsifier.masks()["weight"].cpu()
    stock.weight.data.mul_(mask)
    x, wide = x.requires_grad_(), x.detach().to("cpu", torch.float64).requires_grad_()
    with warnings.catch_warnings(action="ignore"):  # of padding="same" with an even kernel
        expected = stock(wide)
    dy = integers(*expected.shape, most=1)
    dx, dweight, *dbias = torch.autograd.grad(expected, [wide, *stock.parameters()], dy.double())

    (y := layer(x)).backward(dy.to(y))
    (whole,) = torch.autograd.grad(layer(x), layer.weight, dy.to(y))
    torch.testing.assert_close(
        [t.cpu().double() for t in (y, x.grad, *(p.grad for p in layer.parameters()), whole)],
        [t.to(y.dtype).double() for t in (expected, dx, dweight * mask, *dbias, dweight)],
        atol=0,
        rtol=0,
        msg=lambda text: f"{layer} on {x.shape}, {options}: {text}",
    )
    assert y.is_contiguous() or not x.is_contiguous() or 1 in x.shape
    return sparsifier.report()["weight"]

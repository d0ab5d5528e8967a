"""The shrunk model against the one that is masked by hand, on inputs other than the example."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import workbench as wb
from tests.surgery.nets import Net, masked, mlp, same, seasoned, untouched
from workbench.models import GPT, ResNet
from workbench.surgery.resize import plan_resize, structure

IMAGE, ROWS, STEPS = (2, 3, 8, 8), (5, 6), (2, 5, 6)


def shrunk_exactly(model, shape, **how):
    """Returns the outputs that each layer has left."""
    original = copy.deepcopy(seasoned(model))
    assert wb.shrink(model, torch.randn(shape), **how) is model
    report, x = wb.shrink_report(model), torch.randn(shape[0] + 1, *shape[1:])
    kept = {name: layer.kept for name, layer in report.layers.items()}
    same(model(x), masked(original, kept)(x))
    assert not report.inexact and report.difference < 1e-5
    plan_resize(original, structure(model)).apply()
    original.load_state_dict(model.state_dict())
    untouched(original, model)
    assert torch.equal(original(x), model(x))
    return [layer.after for layer in report.layers.values()]


def conv(inputs, outputs, size=1, **options):
    return nn.Conv2d(inputs, outputs, size, **options)


@pytest.mark.parametrize("biases", list(itertools.product([False, True], repeat=3)))
def test_odd_sizes_with_any_mix_of_biases(biases):
    a, b, c = map(nn.Linear, (7, 5, 6), (5, 6, 3), biases)
    model, rows = nn.Sequential(a, nn.Sigmoid(), b, nn.GELU(), c), b.weight.detach().clone()
    assert shrunk_exactly(model, (4, 7), keep={"0": [4, 0, 2], "2": [5, 1]}) == [3, 2, 3]
    assert torch.equal(b.weight, rows[[1, 5]][:, [0, 2, 4]])


def pooled(pool, features):
    return nn.Sequential(
        conv(3, 6, 3, padding=1), nn.ReLU(), pool, nn.Flatten(), nn.Linear(features, 2)
    )


def residual(net, x):
    x = net.stem(x)
    x += net.norm(net.b(net.a(x).relu()))
    return net.head(x.relu().mean((2, 3)))


def squeezed_and_excited(net, x):
    x = net.a(x)
    gate = net.up(net.down(functional.adaptive_avg_pool2d(x, 1).flatten(1)).relu()).sigmoid()
    return net.b(x * gate[:, :, None, None].expand_as(x))


def shuffled(net, x):
    x = net.a(x)
    return net.b(x.view(len(x), 2, -1, 8, 8).transpose(1, 2).reshape(len(x), -1, 8, 8))


def attended(net, x):
    q, k, v = (
        own.view(len(x), -1, net.num_heads, 2).transpose(1, 2)
        for own in net.qkv(x).split(net.inner_dim, -1)
    )
    weights = (q @ k.transpose(-2, -1) / q.shape[-1] ** 0.5).softmax(-1)
    return net.out(torch.einsum("bhqk,bhkd->bqhd", weights, v).flatten(2))


def grouped_queries(net, x):
    q, k, v = (own(x).unflatten(-1, (-1, 2)).transpose(1, 2) for own in (net.q, net.k, net.v))
    mixed = functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    return net.out(mixed.transpose(1, 2).flatten(2))


def linears(**sizes):
    return {name: nn.Linear(*own) for name, own in sizes.items()}


CASES = {
    "max pool to 2x2": (lambda: pooled(nn.MaxPool2d(4), 24), IMAGE, [3, 2]),
    "average pool": (lambda: pooled(nn.AvgPool2d(2), 96), IMAGE, [3, 2]),
    "adaptive to 1x1": (lambda: pooled(nn.AdaptiveAvgPool2d(1), 6), IMAGE, [3, 2]),
    "adaptive max to 2x2": (lambda: pooled(nn.AdaptiveMaxPool2d(2), 24), IMAGE, [3, 2]),
    "norms and reflection": (
        lambda: nn.Sequential(
            conv(3, 4, 3, padding="same"),
            nn.BatchNorm2d(4),
            nn.PReLU(4),
            nn.Dropout2d(),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            conv(4, 6, 3, padding=1, padding_mode="reflect", bias=False),
            nn.BatchNorm2d(6, affine=False),
            nn.Hardswish(inplace=True),
            conv(6, 2, 3, stride=2, dilation=2),
        ),
        IMAGE,
        [2, 3, 2],
    ),
    "conv1d": (
        lambda: nn.Sequential(nn.Conv1d(5, 4, 2), nn.Tanh(), nn.MaxPool1d(2), nn.Conv1d(4, 2, 2)),
        STEPS,
        [2, 2],
    ),
    "grouped": (
        lambda: nn.Sequential(conv(3, 8), conv(8, 12, 3, groups=2, bias=False), conv(12, 2)),
        IMAGE,
        [4, 6, 2],
    ),
    "depthwise, twice over": (
        lambda: nn.Sequential(conv(3, 4), conv(4, 8, 3, padding=1, groups=4), conv(8, 2)),
        IMAGE,
        [2, 4, 2],
    ),
    "transposed": (
        lambda: nn.Sequential(
            nn.ConvTranspose2d(3, 8, 3, stride=2),
            nn.ConvTranspose2d(8, 12, 1, groups=2, bias=False),
            nn.ConvTranspose2d(12, 12, 3, groups=12),
            nn.ConvTranspose2d(12, 2, 1, bias=False),
        ),
        IMAGE,
        [4, 6, 6, 2],
    ),
    "residual": (
        lambda: Net(
            residual,
            **{"stem": conv(3, 4), "a": conv(4, 6), "b": conv(6, 4)},
            **{"norm": nn.BatchNorm2d(4), "head": nn.Linear(4, 2)},
        ),
        IMAGE,
        [2, 3, 2, 2],
    ),
    "concatenation with the input": (
        lambda: Net(
            lambda net, x: net.c(torch.cat([net.a(x), x, net.b(x)], -1).relu()),
            **linears(a=(6, 4), b=(6, 8), c=(18, 2)),
        ),
        ROWS,
        [2, 4, 2],
    ),
    "gated": (
        lambda: nn.Sequential(nn.Linear(6, 12), nn.GLU(), nn.Linear(6, 2)),
        ROWS,
        [6, 2],
    ),
    "squeeze and excite": (
        lambda: Net(
            squeezed_and_excited, a=conv(3, 8), b=conv(8, 2), **linears(down=(8, 4), up=(4, 8))
        ),
        IMAGE,
        [4, 2, 4, 2],
    ),
    "shuffle": (lambda: Net(shuffled, a=conv(3, 8), b=conv(8, 2)), IMAGE, [4, 2]),
    "unflatten": (
        lambda: nn.Sequential(nn.Linear(6, 16), nn.Unflatten(1, (4, 2, 2)), conv(4, 2, 2)),
        ROWS,
        [8, 2],
    ),
    "heads by hand": (
        lambda: Net(attended, num_heads=4, inner_dim=8, **linears(qkv=(6, 24), out=(8, 2))),
        STEPS,
        [12, 2],
    ),
    "grouped queries": (
        lambda: Net(grouped_queries, **linears(q=(6, 16), k=(6, 8), v=(6, 8), out=(16, 2))),
        STEPS,
        [8, 4, 4, 2],
    ),
    "repeated": (
        lambda: Net(lambda net, x: net.b(net.a(x).repeat(1, 2)), **linears(a=(6, 4), b=(8, 2))),
        ROWS,
        [2, 2],
    ),
    "one layer called twice": (
        lambda: Net(
            lambda net, x: net.b(net.a(x).relu()) - net.b(net.a(-x).relu()),
            **linears(a=(6, 4), b=(4, 2)),
        ),
        ROWS,
        [2, 2],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_halving(name):
    build, shape, widths = CASES[name]
    assert shrunk_exactly(build(), shape, sparsity=0.5) == widths


def random_graph(rng):
    """Each node reads earlier ones. Returns the model, for images of 3 channels."""
    widths, nodes, layers = [3], [], nn.ModuleList()
    for _ in range(rng.randint(3, 9)):
        a, b = rng.randrange(len(widths)), rng.randrange(len(widths))
        a = rng.choice([a, len(widths) - 1])
        kind = rng.choice(
            ["conv"] * 3 + ["grouped", "depthwise", "norm", "add", "cat", "mul", "flip"]
        )
        width, layer = widths[a], nn.Identity()
        if kind in ("conv", "grouped"):
            groups = 2 if kind == "grouped" and width % 2 == 0 else 1
            width = groups * rng.randint(1, 6)
            layer = conv(widths[a], width, groups=groups, bias=rng.random() < 0.5)
        elif kind == "depthwise":
            layer = conv(width, width, 3, padding=1, groups=width, padding_mode="circular")
        elif kind == "norm":
            layer = nn.BatchNorm2d(width)
        elif kind in ("add", "mul"):
            layer = conv(widths[b], width, bias=rng.random() < 0.5)
        elif kind == "cat":
            width += widths[b]
        widths.append(width)
        nodes.append((kind, a, b, rng.choice([torch.tanh, torch.sigmoid, torch.relu])))
        layers.append(layer)

    def forward(net, x):
        values = [x]
        for (kind, a, b, activation), layer in zip(nodes, net.layers, strict=True):
            if kind in ("add", "mul"):
                y = getattr(torch, kind)(values[a], layer(values[b]))
            elif kind == "cat":
                y = torch.cat([values[a], values[b]], 1)
            else:
                y = values[a].flip(1) if kind == "flip" else layer(values[a])
            values.append(activation(y))
        return net.head(functional.adaptive_avg_pool2d(values[-1], 2).flatten(1))

    return Net(forward, layers=layers, head=nn.Linear(4 * widths[-1], 2))


def test_random_graphs():
    smaller = 0
    for seed in range(60):
        rng = random.Random(seed)
        model, allocation = random_graph(rng), rng.choice(["uniform", "global"])
        shrunk_exactly(model, (2, 3, 4, 4), sparsity=rng.uniform(0.2, 1), allocation=allocation)
        before, after = wb.shrink_report(model).parameters
        smaller += after < before
    assert smaller > 45


def last(net, x):
    return net.head(net.norm(net.rnn(x)[0])[:, -1])


def stacked(net, x):
    return net.head(net.second(net.rnn(x)[0])[0])


def from_states(net, x):
    start = torch.zeros(4, len(x), net.hidden_size)
    _, (h, _) = net.rnn(x, (start, start))
    return net.head(torch.cat([h[-2], h[-1]], 1))


def packed(net, x):
    lengths = torch.arange(len(x)) + 2
    rows = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    y, _ = pad_packed_sequence(net.rnn(rows)[0], batch_first=True)
    return net.head(y[torch.arange(len(x)), lengths - 1])


def unrolled(net, x):
    state = None
    for row in x.unbind(1):
        state = net.rnn(row, state)
    return net.head(state[0])


def recurrent(forward=last, kind=nn.LSTM, norm=nn.Identity, **options):
    rnn = kind(6, 16, **options, **({} if kind is nn.LSTMCell else {"batch_first": True}))
    width = 32 if options.get("bidirectional") else 16
    net = Net(forward, rnn=rnn, norm=norm(width), head=nn.Linear(width, 3), hidden_size=16)
    if forward is stacked:
        net.second = nn.LSTM(16, 16, batch_first=True)
    return net


DEEP = {"num_layers": 2, "bidirectional": True}
RECURRENT = [
    {},
    {"num_layers": 2},
    DEEP,
    {"kind": nn.GRU, **DEEP},
    {"kind": nn.RNN, "bias": False},
    {"forward": stacked},
    {"forward": from_states, **DEEP},
    {"forward": packed},
    {"forward": unrolled, "kind": nn.LSTMCell},
]


@pytest.mark.parametrize("options", RECURRENT)
def test_a_recurrent_unit_leaves_every_gate(options):
    model, kept, x = recurrent(**options), [0, 3, 4, 6, 9, 10, 12, 15], torch.randn(STEPS)
    keep = {name: kept for name in ("rnn", "second") if hasattr(model, name)}
    expected = masked(model, keep)(x)
    wb.shrink(model, torch.randn(3, 4, 6), keep=keep)
    assert model.rnn.hidden_size == 8 and not wb.shrink_report(model).inexact
    same(model(x), expected)


@pytest.mark.parametrize("options", RECURRENT[:6])
def test_halving_an_lstm_before_a_layer_norm(options):
    model, x = recurrent(norm=nn.LayerNorm, **options), torch.randn(STEPS)
    wb.shrink(model, x, sparsity=0.5)
    assert model.rnn.hidden_size == 8 and model(x).shape[-1] == 3
    if options.get("forward") is not stacked:
        assert model.norm.normalized_shape == (model.head.in_features,)
        assert "statistics" in wb.shrink_report(model).inexact["norm"]


def test_each_layer_and_direction_loses_its_own_units():
    model, x = recurrent(from_states, **DEEP), torch.randn(STEPS)
    for weights in model.rnn.all_weights:
        gone = torch.randperm(16)[:8]
        for tensor in weights:
            tensor.data.unflatten(0, (4, 16))[:, gone] = 0
    expected = model(x)
    same(wb.shrink(model, x, sparsity=0.5)(x), expected)


def test_a_returned_hidden_state_shrinks_and_a_final_output_does_not():
    def forward(net, x):
        y, state = net.rnn(x)
        return {"logits": net.head(y), "state": state}

    model, x = recurrent(forward, num_layers=2), torch.randn(STEPS)
    result = wb.shrink(model, x, sparsity=0.5)(x)
    assert result["logits"].shape == (2, 5, 3) and result["state"][1].shape == (2, 2, 8)
    assert "also returned" in repr(wb.shrink_report(model))

    def stream(net, x):
        x = net.a(x)
        return x + net.f(x)

    model = Net(stream, a=nn.Linear(6, 4), f=mlp(4, 8, 4))
    assert shrunk_exactly(model, ROWS, sparsity=0.5) == [4, 4, 4]


def test_zero_padding_spoils_only_the_border():
    model = nn.Sequential(conv(3, 4), nn.Sigmoid(), conv(4, 2, 3, padding=1))
    x, keep = torch.randn(IMAGE), {"0": [1, 2]}
    original, expected = model(x), masked(model, keep)(x)
    result, report = wb.shrink(model, x, keep=keep)(x), wb.shrink_report(model)
    same(result[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1])
    assert report.difference == pytest.approx((result - expected).abs().max().item(), abs=1e-6)
    assert report.change == pytest.approx((result - original).abs().max().item(), abs=1e-6)
    assert report.difference > 1e-3 and "padding" in report.inexact["2"]


@pytest.mark.parametrize(("groups", "width"), [(2, 6), (8, 5)])
@pytest.mark.parametrize("how", [{"sparsity": 3 / 8}, {"keep": {"0": [0, 1, 2, 4, 5]}}], ids=str)
def test_three_of_eight_grouped_channels(groups, width, how):
    model = nn.Sequential(conv(3, 8), conv(8, 8, 3, groups=groups), conv(8, 4))
    assert shrunk_exactly(model, IMAGE, **how)[0] == width == model[1].in_channels
    assert model[1].groups == (2 if groups == 2 else 5)
    spared = wb.shrink_report(model).layers["0"].spared
    assert spared == ({"rounded, since `conv2d` in 1 has 2 equal groups": 1} if groups == 2 else {})


def test_group_norm_keeps_equal_groups():
    model = nn.Sequential(conv(3, 12), nn.GroupNorm(3, 12, affine=False), conv(12, 2))
    wb.shrink(model, torch.randn(IMAGE), keep={"0": [0, 1, 4, 8]})
    kept = wb.shrink_report(model).layers["0"].kept
    assert [i // 4 for i in kept] == [0, 0, 1, 1, 2, 2] and model[1].num_channels == 6


@pytest.mark.parametrize("sparsity", [0.99, 1.0])
def test_one_channel_stays_in_both_branches(sparsity):
    assert shrunk_exactly(CASES["residual"][0](), IMAGE, sparsity=sparsity) == [1, 1, 1, 2]


@pytest.mark.parametrize(
    ("between", "named"),
    [
        (lambda x: x.cumsum(1), "`cumsum` in the model"),
        (lambda x: x.softmax(-1), "`softmax`"),
        (lambda x: torch.fft.fft(x).real, "no rule for `fft_fft`"),
        (lambda x: torch.cat([x[:, 2:], x[:, :2]], 1), "`slice`"),
        (lambda x: x * torch.arange(8), "`mul`"),
        (lambda x: x.view(-1, 8), "code fixes their number, at `view`"),
        (lambda x: x.view(-1, 2, 4).flatten(1), "code fixes their number, at `view`"),
        (lambda x: x / x.shape[1], "code fixes their number, at `div`"),
        (lambda x: x + torch.ones(8), "code fixes their number, at `ones`"),
        (lambda x: {8: x}[x.shape[1]], "code fixes their number"),
    ],
)
def test_what_cannot_be_followed_is_pinned_and_named(between, named, capsys):
    model = Net(
        lambda net, x: net.c(net.b(between(net.a(x).relu())).relu()),
        **linears(a=(6, 8), b=(8, 4), c=(4, 2)),
    )
    widths = shrunk_exactly(model, (4, 6), sparsity=0.5)
    assert widths == [8, 2, 2]
    assert named in repr(wb.shrink_report(model)) and named in capsys.readouterr().err


def test_a_computed_weight_is_pinned():
    model = mlp(6, 8, 8, 4, 2)
    nn.utils.parametrizations.weight_norm(model[2])
    wb.shrink(model, torch.randn(ROWS), sparsity=0.5)
    assert [model[i].out_features for i in (0, 2, 4)] == [8, 8, 2]
    assert "computed" in repr(wb.shrink_report(model))


def test_a_branch_that_only_training_takes():
    def forward(net, x):
        x = net.a(x).relu()
        return (net.b(x), net.auxiliary(x)) if net.training else net.b(x)

    model = Net(forward, **linears(a=(6, 8), b=(8, 2), auxiliary=(8, 3), idle=(8, 8)))
    wb.shrink(model, torch.randn(ROWS), sparsity=0.5)
    assert model.a.out_features == 4 and model(torch.randn(ROWS))[1].shape == (5, 3)
    assert wb.shrink_report(model).unused == ("idle.weight", "idle.bias")


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_feed_forward_width_of_a_stock_transformer(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first)
    model, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(2, 5, 8)
    original = copy.deepcopy(model.eval())
    report = wb.shrink_report(wb.shrink(model, torch.randn(1, 3, 8), sparsity=0.5))
    keep = {name: own.kept for name, own in report.layers.items() if name.endswith("linear1")}
    assert [len(own) for own in keep.values()] == [8, 8]
    with torch.no_grad():  # the fused path
        same(model(x), masked(original, keep)(x))


@pytest.mark.parametrize("crossed", [False, True])
def test_stock_attention_loses_heads_with_its_width(crossed):
    def forward(net, x):
        y = net.a(x)
        padding = x[..., 0] > x[:, :1, 0]
        return net.b(net.attention(y, *[x if crossed else y] * 2, padding)[0])

    sizes = {"kdim": 6, "vdim": 6} if crossed else {}
    attention = nn.MultiheadAttention(8, 4, batch_first=True, **sizes)
    model, x = Net(forward, attention=attention, **linears(a=(6, 8), b=(8, 2))), torch.randn(STEPS)
    for name, tensor in attention.named_parameters():
        if name.endswith("proj_weight"):
            tensor.data.unflatten(0, (-1, 4, 2))[:, [0, 2]] = 0
        elif "bias" in name:
            tensor.data.normal_()
    model = masked(model, {"a": [0, 1, 2, 7], "attention.out_proj": [3, 4, 5, 6]})
    expected = model(x)
    same(wb.shrink(model, torch.randn(3, 4, 6), sparsity=0.5)(x), expected)
    assert (model.attention.embed_dim, model.attention.num_heads) == (4, 2)


def test_heads_stay_if_their_average_is_returned():
    def forward(net, x):
        y, weights = net.attention(*[net.a(x)] * 3)
        return net.b(y), weights

    model = Net(forward, attention=nn.MultiheadAttention(8, 4), **linears(a=(6, 8), b=(8, 2)))
    wb.shrink(model, torch.randn(STEPS), sparsity=0.5)
    assert model.attention.num_heads == 4 and "`mean`" in repr(wb.shrink_report(model))


def test_our_gpt():
    model, tokens = GPT(11, 6, width=16, heads=4), torch.randint(11, (2, 6))
    rows = [16 * part + 4 * head + i for part in range(3) for head in (1, 3) for i in range(4)]
    keep = {"blocks.0.attention.qkv": rows, "blocks.1.mlp.up": range(10)}
    expected = masked(model, keep)(tokens)
    same(wb.shrink(model, tokens[:1, :3], keep=keep)(tokens), expected)
    assert [block.attention.heads for block in model.blocks] == [2, 4]

    wb.shrink(model, tokens, sparsity=0.5)
    assert [block.attention.heads for block in model.blocks] == [1, 2]
    assert model.positions.weight.shape == (6, 8) and model(tokens).shape == (2, 6, 11)


def test_a_tied_head_stays_tied():
    model, tokens = GPT(11, 6, width=16, depth=1), torch.randint(11, (2, 6))
    model.head.weight = model.tokens.weight
    wb.shrink(model, tokens, sparsity=0.5)
    assert model.head.weight is model.tokens.weight and model.head.weight.shape == (11, 8)
    assert [wb.shrink_report(model).layers[name].after for name in ("tokens", "head")] == [8, 11]


def test_our_resnet():
    model, x = ResNet(3, 10, (4, 8), depth=2), torch.randn(IMAGE)
    wb.shrink(model, x, sparsity=0.5)
    halved = ResNet(3, 10, (2, 4), depth=2)
    assert halved.load_state_dict(model.state_dict(), strict=False).missing_keys == []

"""The backend on convolutions: what must fuse, what must be left, and the strides that callers see."""

import copy
import inspect
import re

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from model_zoo import assert_accurate, work
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn.functional import conv2d
from torch.utils._pytree import tree_leaves, tree_map

import warploom as wl
from warploom.compiler.fusion.layouts import CONV
from warploom.ops.conv.api import ConvCall
from warploom.ops.dispatch import dispatch

C, SIDE, LAST = 16, 6, torch.channels_last
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
IMAGE, VECTOR = (2, C, SIDE, SIDE), (C,)
SHAPES = dict(x=IMAGE, r=IMAGE, w=(C, C, 3, 3), p=(C, C, 1, 1), even=(C, C, 2, 4), t=(2, C, 1, 1), fc=(8, C))
SHAPES |= dict(b=VECTOR, m=VECTOR, v=VECTOR, g=VECTOR, s=VECTOR, row=(SIDE,))


def arguments(function, dtype=torch.bfloat16):
    """One random tensor for each of the function's parameters, shaped by its name. v is a variance."""
    tensors = {name: torch.randn(SHAPES[name]) for name in inspect.signature(function).parameters}
    scaled = [t.abs() + 0.1 if name == "v" else t / 8 if name in ("w", "even") else t for name, t in tensors.items()]
    return [tensor.to(dtype) for tensor in scaled]


def check(function, inputs, **options):
    fast = torch.compile(function, backend="warploom", fullgraph=True, **options)
    found, stock = fast(*inputs), function(*inputs)
    assert_accurate(found, stock, function(*[item.float() for item in inputs]))
    assert tree_map(torch.Tensor.stride, found) == tree_map(torch.Tensor.stride, stock)


def convolutions(graph):
    """Each spelled by its arguments, or "aten" where it is left."""
    found = []
    for node in graph.nodes:
        if node.target is CONV:
            call = ConvCall.from_node(node)
            parts = [name for name in ("scale", "bias", "batch_norm", "residual") if getattr(call, name)]
            found.append("+".join(filter(None, ["conv", *parts, call.activation])).replace("batch_", ""))
        elif node.target is torch.ops.aten.convolution.default:
            found.append("aten")
    return found


def norm(h, m, v, g=None, s=None):
    return F.batch_norm(h, m, v, g, s, eps=0.3)


def frozen(h, m, v, g, s):
    m, v, g, s = (vector.reshape(1, -1, 1, 1) for vector in (m, v, g, s))
    scale = g * (v + 0.3).rsqrt()
    return h * scale + (s - m * scale)


def same(x, w, b=None):
    return conv2d(x, w, b, padding=1)


def column(vector):
    return vector[:, None, None]


# Nothing is left for Inductor in these.
WHOLE = {
    "window": (lambda x, w, b: conv2d(x, w, b, (2, 1), (1, 2), (1, 2)), "conv+bias"),
    "same": (lambda x, even: conv2d(x, even, padding="same"), "conv"),
    "padded": (lambda x, w: conv2d(F.pad(x, (0, 1, 2, 3)), w, stride=2, padding=[1]), "conv"),
    "unbatched": (lambda x, w: conv2d(x[0], w).relu(), "conv"),
    "late bias": (lambda x, w, b: F.gelu(column(b) + conv2d(x, w)), "conv+bias+gelu"),
    "block": (
        lambda x, w, b, m, v, g, s, r: norm(same(x, w, b), m, v, g, s).add_(r).relu_(),
        "conv+bias+norm+residual+relu",
    ),
    "bare norm": (lambda x, p, m, v: F.silu(norm(conv2d(x, p), m, v)), "conv+norm+silu"),
    "frozen": (lambda x, w, m, v, g, s, r: (r + frozen(same(x, w), m, v, g, s)).relu(), "conv+norm+residual+relu"),
    "affine": (lambda x, w, g, s: conv2d(x, w) * column(g) + column(s), "conv+scale+bias"),
    "embedding": (lambda x, w, b, t: conv2d(x, w, b) + t, "conv+bias+residual"),
    "not a bias": (lambda x, w, row: same(x, w) + row, "conv+residual"),
}
PARTLY = {
    "two branches": (
        lambda x, w, p, m, v: (norm(same(x, w), m, v) + norm(conv2d(x, p), m, v)).relu(),
        ["conv+norm", "conv+norm+residual+relu"],
    ),
    "later residual": (lambda x, w, p: same(x, w) + conv2d(x, p).relu(), ["conv+relu", "conv+residual"]),
    "computed bias": (
        lambda x, w: F.silu(conv2d(x[:1, :, :3, :3], w)) + same(x, w),
        ["conv+silu", "conv+bias"],
    ),
    "own input": (lambda x, w: (h := same(x, w).relu()) + same(h, w), ["conv+relu", "conv+residual"]),
    "shared result": (lambda x, w, m, v: (h := same(x, w), norm(h, m, v).relu()), ["conv"]),
    "shared norm": (lambda x, w, m, v: (h := norm(same(x, w), m, v), h.relu()), ["conv+norm"]),
    "late residual": (lambda x, w, r: same(x, w).relu() + r, ["conv+relu"]),
    "scaled residual": (lambda x, w, r: same(x, w).add(r, alpha=2), ["conv"]),
    "scale after bias": (lambda x, w, b, g: same(x, w, b) * column(g), ["conv+bias"]),
    "reversed": (lambda x, w, m, v: (column(m) - same(x, w)) * column(v + 0.3).rsqrt(), ["conv"]),
    "relu6": (lambda x, w: F.relu6(same(x, w) * 4), ["conv"]),
    "padded with ones": (lambda x, w: conv2d(F.pad(x, (1, 1, 1, 1), value=1), w), ["conv"]),
    "grows": (lambda x, w, r: same(x[:1], w) + r, ["conv"]),
    "batch statistics": (lambda x, w, g: F.batch_norm(same(x, w), None, None, g, training=True), ["conv"]),
    "grouped": (lambda x, w, p: conv2d(conv2d(conv2d(x, p), w[:, :8], groups=2), p), ["conv", "aten", "conv"]),
    "transposed": (lambda x, w: F.conv_transpose2d(same(x, w), w), ["conv", "aten"]),
    "one axis": (lambda x, w: F.conv1d(x[:, :, 0], w[:, :, 0]), ["aten"]),
    "attention": (lambda x, w: F.scaled_dot_product_attention(*[same(x, w).view(2, 2, 8, 36)] * 3), ["conv"]),
    "copy by strides": (lambda x, w: torch.as_strided_copy(same(x, w), (4, 5), (7, 2), 3), ["conv"]),
    "own call": (lambda x, w, r: same(wl.conv2d(x, w, padding=1, residual=r), w), ["conv+residual", "conv"]),
}


def observed(x, w, r, fc):
    """Everything that could tell channels-last from contiguous, each with a convolution downstream too."""
    h = same(x, w).relu()
    pooled = F.max_pool2d(h, 2)
    written = same(h, w)
    written.view(2, -1)[:, 5:40] = 0
    r.copy_(written)
    return (
        h,
        h[:, 3:].transpose(1, 2),
        pooled,
        same(pooled, w).as_strided((4, 5), (7, 2), 3),
        same(h, w).view(-1, C) @ fc.T,
        same(h, w).permute(0, 3, 1, 2) * 2,
        same(h, w).view(torch.int8).view(x.dtype),
        same(F.adaptive_avg_pool2d(written, 1), w),
    )


@pytest.mark.parametrize("name", WHOLE)
def test_becomes_one_call(graphs, name):
    function, expected = WHOLE[name]
    check(function, arguments(function))
    assert convolutions(graphs[0]) == [expected]
    assert work(graphs[0]) == ["conv2d"] or name == "unbatched"


@pytest.mark.parametrize("name", PARTLY)
def test_fuses_no_more_than_is_right(graphs, name):
    function, expected = PARTLY[name]
    check(function, arguments(function))
    assert convolutions(graphs[0]) == expected


@pytest.mark.parametrize("name", ["block", "frozen"])
def test_every_size_dynamic(graphs, name):
    function, expected = WHOLE[name]
    check(function, arguments(function), dynamic=True)
    assert convolutions(graphs[0]) == [expected]


def test_fp32_and_a_disabled_operator_are_left(graphs):
    function = WHOLE["block"][0]
    torch.compile(function, backend="warploom")(*arguments(function, torch.float32))
    wl.configure(disable=["conv2d"])
    check(function, arguments(function))
    assert [convolutions(graph) for graph in graphs] == [["aten"], ["aten"]]


@pytest.mark.parametrize("recorder", ["graphs", "lowered"])
def test_callers_see_eagers_strides(request, recorder):
    seen, inputs = request.getfixturevalue(recorder), arguments(observed)
    sides = [[item.to(dtype, copy=True) for item in inputs] for dtype in (torch.bfloat16,) * 2 + (torch.float32,)]
    functions = torch.compile(observed, backend="warploom", fullgraph=True), observed, observed
    found, stock, exact = [(*function(*side), side[2]) for function, side in zip(functions, sides, strict=True)]
    assert [item.stride() for item in found] == [item.stride() for item in stock]
    assert found[1].data_ptr() == found[0][:, 3:].data_ptr()
    assert_accurate(found, stock, exact)
    assert next(node for node in seen[0].nodes if node.target is CONV).meta["val"].stride(1) == 1


class Block(nn.Module):
    """As torchvision and timm write it."""

    def __init__(self, before, after, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 1, bias=False), nn.BatchNorm2d(after)
        self.relu, self.downsample = nn.ReLU(inplace=True), nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after))

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += self.downsample(x)
        return self.relu(out)


FIRST, LATER = "conv+norm+relu", "conv+norm+residual+relu"
RESNET = [FIRST, FIRST, LATER, FIRST, "conv+norm", LATER]


def randomised(model):
    for layer in model.modules():  # a fresh batch norm does nothing, which would hide a lost one
        if isinstance(layer, nn.BatchNorm2d):
            for values, mean in (layer.weight, 1), (layer.running_var, 1), (layer.bias, 0), (layer.running_mean, 0):
                values.data.normal_(mean, 0.2)
    return model.eval()


def resnet():
    stem = nn.Conv2d(3, C, 7, 2, 3, bias=False), nn.BatchNorm2d(C), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * C, 8)
    return randomised(nn.Sequential(*stem, Block(C, C, 1), Block(C, 2 * C, 2), *head))


def check_net(fast, model, x):
    assert_accurate(fast(x), model(x), copy.deepcopy(model).float()(x.float()))


def images(batch=2, device="cpu"):
    return torch.randn(batch, 3, 32, 32).to(device, torch.half)


@pytest.mark.parametrize("device", DEVICES)
def test_a_contiguous_resnet_stays_channels_last_with_no_copy(lowered, monkeypatch, device):
    model, x, run, layouts = resnet().to(device, torch.half), images(device=device), CONV._direct, []

    def record(x, weight, *others):
        layouts.append((x.is_contiguous(memory_format=LAST), weight.data_ptr()))
        return run(x, weight, *others)

    monkeypatch.setattr(CONV, "_direct", record)
    fast, before = torch.compile(model, backend="warploom"), wl.stats()
    _, (code,) = run_and_get_code(fast, x)
    weights = [layer.weight.data_ptr() for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    assert layouts == [(index > 0, weight) for index, weight in enumerate(weights)]
    assert convolutions(lowered[0]) == RESNET
    assert len(re.findall(r"= async_compile\.", code)) == 2  # the two poolings
    check_net(fast, model, x)
    model.load_state_dict(resnet().state_dict())
    check_net(fast, model, x)
    assert len(lowered) == 1 and wl.stats().fallbacks == before.fallbacks


def test_fp32_batch_norms_and_a_dynamic_batch(graphs):
    model = resnet().to(torch.half, memory_format=LAST)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.float()
    fast = torch.compile(model, backend="warploom")
    for batch in 2, 3, 5:
        check_net(fast, model, images(batch).contiguous(memory_format=LAST))
    assert [convolutions(graph) for graph in graphs] == [RESNET, RESNET]


def test_autocast(graphs):
    model, x = resnet(), images().float()
    with torch.autocast("cpu", torch.bfloat16):
        found, stock = torch.compile(model, backend="warploom")(x), model(x)
    assert_accurate(found, stock, model(x))
    assert convolutions(graphs[0]) == RESNET


@pytest.mark.parametrize("training", [False, True])
def test_gradients_and_running_statistics_are_true(graphs, training):
    block, x = randomised(Block(C, C, 2)).train(training).half(), torch.randn(IMAGE).half()

    def step(dtype, wrap=lambda model: model):
        model, leaf = copy.deepcopy(block).to(dtype), x.to(dtype, copy=True).requires_grad_()
        with torch.enable_grad():
            result = wrap(model)(leaf)
            gradients = torch.autograd.grad(result.square().sum(), [leaf, *model.parameters()])
        return result, gradients, list(model.buffers())

    found = step(torch.half, lambda model: torch.compile(model, backend="warploom"))
    assert_accurate(found, step(torch.half), step(torch.float32))
    assert convolutions(graphs[0]) == ["conv"] * 3


@pytest.mark.parametrize("device", DEVICES)
def test_8_bit_calls_are_made_directly(device):
    def function(x, w, scale):
        def layer(x, residual, dtype):
            options = dict(padding=(1,) * 4, activation="relu", channels_last=True, residual_scale=0.5, out_scale=2.0)
            return dispatch(ConvCall(x, w, residual, scale, out_dtype=dtype, **options))

        return layer(layer(x, None, torch.uint8), x, torch.half)

    x, w = (torch.randint(-9, 9, SHAPES[name], dtype=torch.int8).to(device, memory_format=LAST) for name in "xw")
    scale = torch.rand(C, device=device) / 16
    found, (code,) = run_and_get_code(torch.compile(function, backend="warploom", fullgraph=True), x, w, scale)
    assert torch.equal(found, function(x, w, scale)) and found.any()
    assert code.count("conv2d.default._direct(") == 2 and "= async_compile." not in code


def rows(report, key):
    return {row["name"]: row.get("fusions") or row.get("reason") for row in report.as_dict()[key]}


def test_optimize_reports_transformers_resnet(graphs):
    config = hf.ResNetConfig(embedding_size=C, hidden_sizes=[32, 64], depths=[2, 1], num_labels=8)
    model, x = randomised(hf.ResNetForImageClassification(config)).half(), images()
    stock, report = copy.deepcopy(model), wl.optimize(model)
    assert "1 of 1 linear layers and 12 of 12 convolutions will run" in str(report)
    result = wl.compare(model, x, output_hidden_states=True)
    assert 0 < result.error <= 2 * result.stock_error
    found, expected = (tree_leaves(run(x, output_hidden_states=True)) for run in (model, stock))
    assert [item.stride() for item in found] == [item.stride() for item in expected]
    replaced, first = rows(report, "replaced"), "resnet.encoder.stages.0.layers.0"
    assert replaced[f"{first}.shortcut.convolution"] == ["batch norm", "residual", "relu"]
    assert replaced[f"{first}.shortcut.normalization"] == ["inside the convolution"]
    assert len(replaced) == 25 and not rows(report, "left")


def test_the_report_knows_a_weight_that_is_computed(graphs):
    class Standardised(nn.Conv2d):
        def forward(self, x):
            return conv2d(x, (self.weight - self.weight.mean((1, 2, 3), keepdim=True)) / self.weight.std())

    model = nn.Sequential(Standardised(3, C, 3, bias=False), nn.ReLU()).half()
    report = wl.optimize(model)
    model(images())
    assert rows(report, "replaced") == {"0": ["relu"]}


def test_the_report_says_why_a_layer_is_left(graphs):
    layers = nn.Conv2d(3, C, 1), nn.BatchNorm2d(C), nn.Conv2d(C, C, 3, groups=C), nn.BatchNorm2d(C).eval()
    model = nn.Sequential(*layers, nn.ConvTranspose2d(C, C, 2)).half()
    report = wl.optimize(model)
    forecast = rows(report, "left")
    model(images())
    left = rows(report, "left")
    for name, cause in {"1": "training", "2": "16 groups", "3": "no convolution", "4": "transposed"}.items():
        assert cause in left[name]
    assert forecast == {name: left[name] for name in "24"} and ": 1 of 3 convolutions run" in str(report)

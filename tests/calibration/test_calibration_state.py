"""Which state dicts a calibrated copy takes, and which it refuses."""

import copy
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from calibration_models import Custom, ResNet, error, images, left, ready
from torch import nn

import warploom as wl

X = images(channels=16)


def record(state):
    return json.loads(bytes(state["_extra_state"].tolist()))


def frozen():
    """This file is never made again. It has a copy's state dict, an input, and what the copy then gave."""
    state = safetensors.torch.load_file(Path(__file__).parents[1] / "released/calibrated.safetensors")
    assert record(state)["version"] == 2
    return state, state.pop("input"), state.pop("result")


def assert_refused(model, state, message, **options):
    before, report = copy.deepcopy(model.state_dict()), model.report
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(state, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.report is report


def test_a_saved_state_restores_the_choices_too(tmp_path):
    model, x = ready(Custom, lambda m, x: m.b(m.a(x))), images(channels=16)
    blank = wl.calibrate(model, x[:1])
    model.a.bias += 200
    model.b.bias -= 200 * model.b.weight.sum((1, 2, 3))
    saved = wl.calibrate(model, x)
    assert (list(left(blank)), list(left(saved))) == ([], ["b"])
    safetensors.torch.save_file(saved.state_dict(), tmp_path / "a.safetensors")
    torch.save(blank.state_dict(), tmp_path / "b.pt")
    other = copy.deepcopy(blank)
    other.load_state_dict(safetensors.torch.load_file(tmp_path / "a.safetensors"))
    assert torch.equal(other(x), saved(x)) and other.report.as_dict() == saved.report.as_dict()
    other.load_state_dict(torch.load(tmp_path / "b.pt"))
    assert torch.equal(other(x), blank(x))


def test_version_2_still_loads(calibrated):
    (state, x, result), model = frozen(), copy.deepcopy(calibrated)
    assert error(model(x), result) > 0.5
    model.load_state_dict(state)
    assert error(model(x), result) < 0.002
    assert model.report.as_dict()["images"] == 24 and list(left(model)) == ["stem.0"]
    strided = ready(ResNet)
    strided.stem[0].stride = (2, 2)
    assert_refused(wl.calibrate(strided, x), state, r"conv2d in stem.0 has stride \[1, 1\] there and \[2, 2\] here")


def test_other_shapes_and_versions_are_refused(calibrated):
    model, wider = copy.deepcopy(calibrated), wl.calibrate(ready(ResNet, 32), images()).state_dict()
    assert_refused(model, wider, r"of another network: model.head.weight is \[10, 64\] there and \[10, 32\] here")
    for version in 1, 3:
        other = torch.tensor(list(json.dumps(record(wider) | {"version": version}).encode())).byte()
        assert_refused(model, wider | {"_extra_state": other}, f"has version {version}, and .* reads version 2")


@pytest.mark.parametrize("strict", [True, False])
def test_layers_without_their_record_are_refused(calibrated, strict):
    state, *_ = frozen()
    del state["_extra_state"]
    assert_refused(copy.deepcopy(calibrated), state, "lacks _extra_state", strict=strict)


def chain(first=None, activation=nn.ReLU, window=3, stride=1, slope=0.1, last=nn.Hardswish):
    return nn.Sequential(
        nn.Conv2d(16, 16, 3, **first or {}),
        activation(),
        nn.MaxPool2d(window, 1),
        nn.Conv2d(16, 16, 1),
        nn.LeakyReLU(slope),
        nn.Conv2d(16, 16, 3, stride, groups=16),
        last(),
    )


@pytest.fixture(scope="module")
def plain():
    return wl.calibrate(ready(chain), X * 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"first": {"stride": (1, 2)}}, r"conv2d in 0 has stride \[1, 2\] there and \[1, 1\] here"),
        ({"first": {"padding": 1}}, r"conv2d in 0 has padding \[1, 1, 1, 1\] there and \[0, 0, 0, 0\] here"),
        ({"first": {"dilation": 2}}, r"conv2d in 0 has dilation \[2, 2\] there and \[1, 1\] here"),
        ({"first": {"padding": 1, "padding_mode": "reflect"}}, "runs pad in 0 there"),
        ({"activation": nn.SiLU}, "conv2d in 0 has activation silu there and relu here"),
        ({"activation": nn.ReLU6}, "conv2d in 0 has activation none there and relu here"),
        ({"window": 2}, r"max_pool2d in 2 has kernel_size \[2, 2\] there and \[3, 3\] here"),
        ({"slope": 0.2}, "leaky_relu in 4 has negative_slope 0.2 there and 0.1 here"),
        ({"stride": 2}, r"conv2d in 5 has stride \[2, 2\] there and \[1, 1\] here"),
        ({"last": nn.Mish}, "runs mish in 6 there and hardswish in 6 here"),
    ],
)
def test_another_layer_with_the_same_shapes_is_refused(plain, change, message):
    assert_refused(plain, wl.calibrate(ready(lambda: chain(**change)), X).state_dict(), message)


def inside_autocast(function):
    def forward(m, x):
        h = m.b(m.a(x))
        with torch.autocast(x.device.type, enabled=False):
            return function(h.float())

    return forward


PAIRS = {
    "a residual": (
        lambda m, x: m.b(h := m.a(x)) + h,
        lambda m, x: m.b(m.a(x)),
        "conv2d in b has residual from conv2d in a there and none here",
    ),
    "a computed size": (
        lambda m, x: m.b(F.interpolate(m.a(x), (x.shape[2] * 2, 4))),
        lambda m, x: m.b(F.interpolate(m.a(x), (x.shape[2] * 3, 4))),
        "has output_size .2048 .* there and .3072",
    ),
    "inside autocast": (inside_autocast(torch.tanh), inside_autocast(torch.sigmoid), "runs tanh .* there and sigmoid"),
}


@pytest.mark.parametrize("name", PAIRS)
def test_another_forward_with_the_same_shapes_is_refused(name):
    *forwards, message = PAIRS[name]
    saved, blank = (wl.calibrate(ready(Custom, forward), X) for forward in forwards)
    assert_refused(blank, saved.state_dict(), message)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_dtype_device_and_first_batch_may_differ(device, dtype):
    def forward(m, x, y):
        h = F.interpolate(F.max_pool2d(m.a(x.contiguous()).relu(), 2), size=x.shape[2:])
        h = inside_autocast(torch.tanh)(m, h + y.to(h.dtype)).to(x.dtype)
        return (h + torch.ones(x.shape[-1], dtype=x.dtype, device=x.device)).view(x.shape[0], -1)

    model, small = ready(Custom, forward), images(1, 16, 6, 10).contiguous(memory_format=torch.channels_last)
    saved = wl.calibrate(model, [{"x": X, "y": X}])
    blank = wl.calibrate(model.to(device, dtype), [{"y": small, "x": small}])
    blank.load_state_dict(saved.state_dict())
    assert error(blank(x=X.to(device, dtype), y=-X.to(device, dtype)), saved(x=X, y=-X)) < 0.01

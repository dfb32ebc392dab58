"""What wl.calibrate makes of each kind of network."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from calibration_models import Custom, error, images, left, ready, unit
from torch import nn

import warploom as wl
from warploom.ops.conv.api import ConvCall

CLOSE = 0.03  # a few roundings to 8 bits


def calls(monkeypatch, model, x):
    """The dtypes of each convolution's input, residual and result."""
    seen, reference = [], ConvCall.reference

    def spy(call):
        seen.append((call.x.dtype, getattr(call.residual, "dtype", None), call.out_dtype))
        assert call.weight.is_contiguous(memory_format=torch.channels_last)
        assert call.x.shape[1] == 3 or call.x.is_contiguous(memory_format=torch.channels_last)
        return reference(call)

    monkeypatch.setattr(ConvCall, "reference", spy)
    model(x)
    return seen


def test_activations_stay_in_8_bits_from_the_stem_on(calibrated, monkeypatch):
    u8, i8 = torch.uint8, torch.int8
    wanted = [(torch.float16, None, u8), (u8, None, u8), (u8, u8, u8), (u8, None, u8), (u8, None, i8), (u8, i8, u8)]
    assert calls(monkeypatch, calibrated, images(2)) == [*wanted, (u8, None, u8), (u8, u8, u8)]


def test_the_report_names_what_is_not_8_bit(calibrated):
    report = calibrated.report.as_dict()
    assert (report["model"], report["images"], len(report["quantized"])) == ("ResNet", 32, 7)
    assert left(calibrated) == {"stem.0": "the input has 3 channels, which is no multiple of 16"}
    assert "7 of 8 convolutions are 8-bit" in str(calibrated.report) and "  stem.0" in str(calibrated.report)


def test_the_reported_error_is_that_of_the_copy(resnet, calibrated):
    found, exact = (each(images(32)[16:]) for each in (calibrated, resnet))
    measured = error(found - found.mean(1, keepdim=True), exact - exact.mean(1, keepdim=True))
    assert calibrated.report.as_dict()["error"] == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize("shape", [(1, 16, 16), (5, 16, 16), (2, 37, 22), (3, 3, 3)])
def test_any_batch_and_image_size(resnet, calibrated, shape):
    x = images(shape[0], 3, *shape[1:], seed=2)
    assert error(calibrated(x), resnet(x)) < CLOSE


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_dtype_and_the_original_is_untouched(resnet, device, dtype):
    model, x = copy.deepcopy(resnet).to(device, dtype), images(seed=2)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    calibrated = wl.calibrate(model, [images(16)])
    assert torch.equal(random, torch.get_rng_state())
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    for tensor in model.state_dict().values():
        tensor.zero_()
    fallbacks = wl.stats().fallbacks
    result = calibrated(x.to(device, dtype))
    assert (result.dtype, result.device.type, wl.stats().fallbacks) == (dtype, device, fallbacks)
    assert error(result, resnet(x)) < CLOSE


def test_a_transformers_model_keeps_its_keywords_and_output():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[64], depths=[2], num_labels=10)
    model, x = ready(transformers.ResNetForImageClassification, config), images(2, height=32, seed=2)
    calibrated = wl.calibrate(model, [{"pixel_values": images(height=32), "labels": torch.arange(8)}])
    assert len(calibrated.report.as_dict()["quantized"]) >= 6
    torch.compiler.reset()
    compiled = torch.compile(calibrated, backend="eager", fullgraph=True)
    for result in calibrated(x), calibrated(pixel_values=x, labels=None), compiled(pixel_values=x):
        assert type(result) is type(model(x)) and list(result) == ["logits"]
        assert error(result.logits, model(x).logits) < CLOSE


def test_channels_of_very_different_sizes_keep_their_precision():
    """One step for the whole tensor would leave the small channels five levels."""
    model, x = ready(lambda: nn.Sequential(unit(16, 16), nn.ReLU(), unit(16, 16))), images(channels=16, seed=2)
    sizes = torch.tensor([50.0] + [1.0] * 15)
    model[0][1].weight *= sizes
    model[0][1].bias *= sizes
    model[2][0].weight /= sizes[:, None, None]
    calibrated = wl.calibrate(model, [images(16, 16)])
    assert not left(calibrated) and error(calibrated(x), model(x)) < CLOSE


def test_a_sensitive_layer_stays_in_16_bits():
    """The last layer reads small differences on top of a large offset."""
    model, x = ready(Custom, lambda m, x: m.b(m.a(x))), images(channels=16, seed=2)
    model.a.bias += 200
    model.b.bias -= 200 * model.b.weight.sum((1, 2, 3))
    calibrated = wl.calibrate(model, [images(16, 16)])
    assert list(left(calibrated)) == ["b"] and left(calibrated)["b"].startswith("sensitive")
    assert calibrated.report.as_dict()["quantized"] == ["a"] and error(calibrated(x), model(x)) < 0.2


def test_values_beyond_fp16_get_bf16():
    model, x = ready(lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3))), images() * 1e6
    assert error(wl.calibrate(model, x)(x), model(x)) < CLOSE


def test_dead_channels_and_filters_stay_finite():
    model, x = ready(Custom, lambda m, x: m.b(m.a(x).relu()) + m.b(m.a(x * 0).mul(0).relu())), images(channels=16)
    model.a.weight[:4], model.a.bias[:4], model.b.weight[0] = 0, -1, 0
    assert error(wl.calibrate(model, x)(x), model(x)) < CLOSE


def write_through_a_view(m, x):
    h = F.batch_norm(m.a(x), m.b.bias, m.a.bias + 2)
    h[:, :4] *= -3
    return m.b(h)


def write_after_a_read(m, x):
    h = m.a(x)
    read = m.b(h)
    return h.relu_() + read


def write_after_dropout(m, x):
    h = m.a(x)
    F.dropout(h, training=False).add_(1)
    return m.b(h)


def frozen_norm(m, x):
    gain = m.b.bias.add(2).rsqrt().reshape(1, -1, 1, 1)
    return m.b(F.dropout(m.a(x) * gain + m.b.bias[:, None, None], training=False).relu())


FORWARDS = {
    "silu and gelu": lambda m, x: F.gelu(m.b(h := F.silu(m.a(x))) + h, approximate="tanh"),
    "foreign operators": lambda m, x: m.b(F.relu6(m.a(x)) * x.mean((2, 3), keepdim=True).sigmoid()).flatten(1),
    "the input as a residual": lambda m, x: x + m.b(m.a(x).relu()),
    "a broadcast sum": lambda m, x: m.b(m.a(x) + x[:, :1]),
    "a shared layer": lambda m, x: m.a(m.a(x).relu()),
    "a sum with itself": lambda m, x: m.b((h := m.a(x)) + h),
    "computed weights": lambda m, x: m.b(F.conv2d(x, m.a.weight[..., :2] * 2, padding="same", dilation=(2, 1))),
    "a view of the result": lambda m, x: m.b(m.a(x)).view(x.shape[0], -1),
    "sizes read at run time": lambda m, x: m.b(F.interpolate(F.max_pool2d(m.a(x), 2), size=x.shape[2:])),
    "a write through a view": write_through_a_view,
    "a write after a read": write_after_a_read,
    "a write after dropout": write_after_dropout,
    "a frozen norm": frozen_norm,
    "an unused result": lambda m, x: (h := m.b(m.a(x)), m.a(h))[0],
    "a number from a weight": lambda m, x: m.b(m.a(x) * m.a.bias.add(2)[0].item()),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", FORWARDS)
def test_forwards(name):
    model, x = ready(Custom, FORWARDS[name]), images(3, 16, 10, 12, seed=2)
    calibrated = wl.calibrate(model, [images(16, 16)])
    assert len(calibrated.report.as_dict()["quantized"]) == 2
    assert "batch_norm" not in calibrated._network.code
    assert error(calibrated(x), model(x)) < CLOSE


def test_other_convolutions_stay_with_pytorch():
    layers = unit(16, 16), nn.Conv2d(16, 16, 3, groups=16), nn.ConvTranspose2d(16, 24, 2), nn.Conv2d(24, 16, 1)
    model, x = ready(nn.Sequential, *layers), images(channels=16)
    calibrated = wl.calibrate(model, x)
    reasons = left(calibrated)
    assert list(reasons) == ["1", "2", "3"]
    assert "depthwise" in reasons["1"] and "conv_transpose2d" in reasons["2"] and "24 channels" in reasons["3"]
    assert error(calibrated(x), model(x)) < CLOSE


def test_convolutions_of_constants_or_under_autocast_stay_with_pytorch():
    def forward(m, x):
        h = m.a(x) + m.b(m.a.bias.view(1, -1, 1, 1))
        with torch.autocast("cpu", enabled=False):
            return m.b(h)

    model, x = ready(Custom, forward), images(channels=16)
    calibrated = wl.calibrate(model, x)
    constant, inside = left(calibrated).values()
    assert "not depend on the input" in constant and "torch.autocast" in inside
    assert error(calibrated(x), model(x)) < CLOSE


def test_a_sum_that_broadcasts_only_for_larger_images():
    model = ready(Custom, lambda m, x: (h := F.avg_pool2d(m.a(x), 8)) + m.b(h.mean((2, 3), keepdim=True)))
    x = images(channels=16, seed=2)
    assert error(wl.calibrate(model, images(64, 16, 8))(x), model(x)) < CLOSE


def test_nested_arguments_and_results():
    def forward(m, pair, *, gain, flip=False):
        h = m.a(pair["x"]).relu()
        return {"maps": [h, m.b(h) * gain + pair["y"]], "flip": flip, "nothing": None}

    model, x, y = ready(Custom, forward), images(16, 16), images(16, 16, seed=2)
    calibrated = wl.calibrate(model, [{"pair": {"x": x, "y": y}, "gain": 2}])
    found, exact = (each(gain=2, pair={"y": y[:3], "x": x[:3]}) for each in (calibrated, model))
    assert list(found) == list(exact) and (found["flip"], found["nothing"]) == (False, None)
    assert all(error(a, b) < CLOSE for a, b in zip(found["maps"], exact["maps"], strict=True))
    with pytest.raises(ValueError, match="gain must be 2, as it was"):
        calibrated(pair={"x": x, "y": y}, gain=3)

"""The calibrated copy as a module: compiled, moved, cast and called."""

import copy

import pytest
import torch
from calibration_models import Custom, error, images, ready

import warploom as wl


def test_compiles_whole(resnet, calibrated, device):
    torch.compiler.reset()
    model, before = copy.deepcopy(calibrated).to(device).half(), wl.stats()
    compiled = torch.compile(model, backend="warploom", fullgraph=True, dynamic=True)
    for count, height in (2, 16), (5, 20):
        x = images(count, height=height, seed=2)
        with torch.compiler.set_stance("default" if count == 2 else "fail_on_recompile"):
            result = compiled(x.to(device).half())
        assert error(result, calibrated(x)) < 0.005 and error(result, resnet(x)) < 0.03
    assert wl.stats().fallbacks == before.fallbacks
    assert (wl.stats().launches > before.launches) == (device == "cuda")


def test_casts_and_layouts_spoil_nothing(calibrated, device):
    model, x = copy.deepcopy(calibrated).to(device, memory_format=torch.channels_last).bfloat16().half(), images()
    ours = {name: tensor for name, tensor in model.state_dict().items() if ".calibrated." in name}
    assert {tensor.dtype for tensor in ours.values()} == {torch.int8, torch.float16, torch.float32}
    for name, tensor in ours.items():
        original = calibrated.state_dict()[name]
        assert (tensor.device.type, tensor.dtype, tensor.stride()) == (device, original.dtype, original.stride())
        assert torch.equal(tensor.cpu(), original)
    result = model(x.to(device, torch.float16, memory_format=torch.channels_last))
    assert result.dtype is torch.float16 and error(result, calibrated(x)) < 0.01
    assert calibrated(x).dtype is torch.float32


def test_dtypes_and_devices_in_the_forward_follow_the_copy():
    def forward(m, x):
        return m.b(m.a(x.to(m.a.weight.dtype))) + torch.ones(x.shape[-1], dtype=x.dtype, device=x.device)

    x = images(channels=16)
    result = wl.calibrate(ready(Custom, forward), x).to("meta", torch.bfloat16)(x.to("meta"))
    assert (result.dtype, result.device.type, result.shape) == (torch.bfloat16, "meta", x.shape)


def test_a_16_bit_model_keeps_its_fp32_steps():
    model, x = ready(Custom, lambda m, x: m.b(m.a(x)).float().mul(1e3).square()), images(channels=16)
    exact = model(x)
    assert exact.max() > torch.finfo(torch.half).max
    assert error(wl.calibrate(model.half(), x).half()(x.half()), exact) < 0.03


def test_gradients_are_refused_not_dropped(calibrated):
    x = images().requires_grad_()
    with pytest.raises(RuntimeError, match="no gradient"):
        (calibrated(x).sum() + x.sum()).backward()


def test_wrong_calls(calibrated):
    with pytest.raises(ValueError, match=r"x has shape \[8, 4, 16, 16\].* takes \[any, 3, any, any\]"):
        calibrated(images(channels=4))
    with pytest.raises(TypeError, match="calibrated with x, but is given image"):
        calibrated(image=images())
    with pytest.raises(TypeError, match="x must be a tensor"):
        calibrated(3)


ASKING = {
    "a branch": lambda m, x: m.a(x) if x.shape[-1] % 2 else m.b(x),
    "a count of pieces": lambda m, x: torch.cat([m.a(piece) for piece in x.split(8, -1)], -1),
    "a slice that may overrun": lambda m, x: (h := m.a(x)[..., :20]) / h.shape[-1],
}


@pytest.mark.parametrize("name", ASKING)
def test_a_size_that_the_code_asks_about_is_fixed(name):
    model = ready(Custom, ASKING[name])
    calibrated, x = wl.calibrate(model, images(channels=16)), images(1, 16, 5, 16)
    assert error(calibrated(x), model(x)) < 0.03
    with pytest.raises(ValueError, match=r"takes \[any, 16, any, 16\]"):
        calibrated(x[..., :15])

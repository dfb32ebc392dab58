"""A quantised module's weight: every read gives its dequantised values, and no write is lost."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import warploom as wl
from warploom.formats.tensor import PackedTensor
from warploom.patching.quantized import convert

MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


def stock(device="cpu"):
    return nn.Linear(40, 40, device=device, dtype=torch.half)


@pytest.fixture
def layer(device):
    convert(layer := stock(device), "w8a16")
    return layer


SOURCES = {
    "weight": lambda layer: layer.weight,
    "data": lambda layer: layer.weight.data,
    "transpose": lambda layer: layer.weight.detach().T,
    "chunk": lambda layer: layer.weight.data.chunk(1)[0],
    "reshaped": lambda layer: layer.weight.reshape(-1).unflatten(0, (40, 40)).contiguous(),
    "state": lambda layer: layer.state_dict()["weight"],
    "state's data": lambda layer: layer.state_dict()["weight"].cpu().data.split(40)[0],
}
WRITES = [
    lambda w: w.copy_(torch.ones_like(w)),
    lambda w: w.__setitem__(3, 0),
    lambda w: w.__imul__(2),
    lambda w: w.unbind()[1].zero_(),
    lambda w: w.fill_diagonal_(0),
    lambda w: w.apply_(abs),
    lambda w: nn.init.normal_(w),
    lambda w: nn.functional.relu(w, inplace=True),
    lambda w: torch.neg(w, out=w),
    lambda w: torch._foreach_mul_([torch.ones_like(w), w], 2),
    lambda w: wl.linear(torch.ones_like(w), torch.ones_like(w), out=w),
    lambda w: setattr(w, "data", torch.ones_like(w)),
    lambda w: torch.from_dlpack(w).zero_(),
]


@MODES
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.filterwarnings("ignore:.*tensor subclass")
def test_every_write_is_refused(layer, source, mode):
    before = layer.weight.clone()
    with mode():
        weight = SOURCES[source](layer)
        for write in WRITES:
            with pytest.raises(RuntimeError, match="only load_state_dict can change it"):
                write(weight)
        for array in [weight.numpy(force=True), *([np.asarray(weight)] if weight.is_cpu else [])]:
            with pytest.raises(ValueError, match="read-only"):
                array.fill(0)
    assert torch.equal(layer.weight, before)


def test_a_pass_over_the_state_stops_before_it_changes_the_bias(layer):
    bias = layer.bias.clone()
    with pytest.raises(RuntimeError, match="only load_state_dict"):
        for tensor in layer.state_dict().values():
            tensor.zero_()
    assert torch.equal(layer.bias, bias)


def test_a_collective_cannot_write_it(layer):
    group = torch.distributed.ProcessGroup(torch.distributed.HashStore(), 0, 1)
    with pytest.raises(RuntimeError, match="only load_state_dict"):
        group.broadcast([layer.weight])


@MODES
def test_reads_dequantise(device, mode):
    layer = stock(device)
    wanted = wl.quantize(layer.weight, "fp8").dequantize(torch.half)
    convert(layer, "fp8")
    with mode():
        weight = layer.weight
        assert torch.equal(weight, wanted) and torch.equal(wanted @ weight.T, wanted @ wanted.T)
        assert weight[2].tolist() == weight.tolist()[2] == wanted[2].tolist()
        assert f"{weight[2, 1]:.2f}" == f"{wanted[2, 1]:.2f}"
        assert torch.equal(weight.to(torch.int8), wanted.to(torch.int8)) and weight.float().dtype is torch.float32
        assert type(weight.clone().zero_()) is torch.Tensor and type(weight.to("cpu", copy=True)) is PackedTensor
        assert torch.equal(wl.linear(wanted, weight, layer.bias), layer(wanted))
    given = stock(device).weight
    given.data = weight.data
    assert torch.equal(given, wanted)


@MODES
def test_no_kernel_is_given_its_null_pointer(layer, device, mode):
    given = stock(device).weight
    before = given.clone()
    with mode(), pytest.raises(RuntimeError, match="incompatible tensor type"):
        given.data = layer.weight
    assert torch.equal(given, before)


def reloaded(item):
    torch.save(item, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_copies_of_the_state_are_plain(layer, tmp_path):
    state, assigned, given = layer.state_dict(), stock(), stock()
    wl.save_weights({"weight": layer.weight}, tmp_path / "file")
    assigned.load_state_dict(layer.state_dict(), assign=True)
    given.weight.data = layer.state_dict()["weight"]
    copies = copy.deepcopy(state), pickle.loads(pickle.dumps(state)), reloaded(state), load(save(state))
    for each in *copies, wl.load_weights(tmp_path / "file"), assigned.state_dict(), given.state_dict():
        assert type(each["weight"]) is torch.Tensor and torch.equal(each["weight"], state["weight"])
    assert type(assigned.weight) is nn.Parameter and assigned.weight.requires_grad


@pytest.mark.parametrize("assign", [False, True])
def test_loading_quantises_a_weight_whole_or_not_at_all(layer, device, assign):
    state = stock(device).state_dict()
    wanted = wl.quantize(state["weight"], "w8a16").dequantize(torch.half)
    layer.load_state_dict(state, assign=assign)
    state["weight"][:-1], state["weight"][-1, 7] = 1, torch.nan
    with pytest.raises(RuntimeError, match=r"cannot quantise weight: weight\[39, 7\] is nan"):
        layer.load_state_dict(state, assign=assign)
    assert type(layer.weight) is PackedTensor and torch.equal(layer.weight, wanted)


def test_a_meta_layer_is_assigned_its_weight(layer):
    state = layer.state_dict()
    layer.to("meta").load_state_dict(state, assign=True)
    assert type(layer.weight) is PackedTensor and torch.equal(layer.weight, state["weight"])


def test_copies_of_the_weight_stay_packed_and_apart(layer):
    before = layer.weight.clone()
    copies = copy.deepcopy(layer).weight, pickle.loads(pickle.dumps(layer)).weight, reloaded(layer.weight)
    layer.share_memory().load_state_dict(stock().state_dict())
    assert all(type(each) is PackedTensor and torch.equal(each, before) for each in copies)
    assert not torch.equal(layer.weight, before)

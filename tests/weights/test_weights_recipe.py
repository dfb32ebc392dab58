"""The recipe for a new weight format in docs/contributing.md, carried out."""

import copy

import pytest
import torch
import transformers
from torch import nn

import warploom as wl
from warploom.formats import registry
from warploom.formats.format import ROWS, Part
from warploom.formats.quantized import QuantizedFormat
from warploom.gemm.policies.operand_b import Dequantised
from warploom.torch_private import inductor


class Signs(QuantizedFormat):
    """Each value's sign, times its row's mean magnitude."""

    granularity = 1, 1

    def shapes(self, shape, values):
        return shape, shape[:-1]

    def pack(self, weight):
        data = self.parts[0].empty(weight.shape, torch.int8, weight.device)
        return data.copy_(weight.sign()), weight.float().abs().mean(-1)

    def dequantize(self, parts, shape, dtype):
        return parts[0].to(dtype) * parts[1][..., None]

    def narrow(self, parts, axis, start, length):
        return parts[0].narrow(axis, start, length), parts[1].narrow(-1, start, length) if axis == ROWS else parts[1]


SIGNS = Signs("signs", (Part("data", torch.int8, padded_rows=True), Part("scales", torch.float32)), Dequantised())


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    """As if it had been in FORMATS when the registry was imported."""
    monkeypatch.setitem(registry.FORMATS, "signs", SIGNS)
    monkeypatch.setattr(registry, "QUANTIZED", [*registry.QUANTIZED, SIGNS])
    registry.SCHEMES.append("signs")
    with torch.no_grad():
        yield
    registry.SCHEMES.remove("signs")


def rounded(weight):
    return weight.sign() * weight.abs().mean(-1, keepdim=True)


def test_the_operators_and_weight_files_take_it(tmp_path):
    dense = {"linear": torch.randn(24, 40), "gate_up": torch.randn(3, 32, 40) / 8, "down": torch.randn(3, 40, 16)}
    wl.save_weights({name: wl.quantize(weight, "signs") for name, weight in dense.items()}, tmp_path / "file")
    x, ids, shares = torch.randn(5, 40), torch.randint(3, (5, 2)), torch.rand(5, 2)
    found, wanted = (
        (wl.linear(x, each["linear"], gated=True), wl.moe(x, each["gate_up"], each["down"], ids, shares))
        for each in (wl.load_weights(tmp_path / "file"), {name: rounded(weight) for name, weight in dense.items()})
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_optimize_takes_it():
    model, x = nn.Sequential(nn.Linear(64, 32), nn.ReLU()).half(), torch.randn(3, 64).half()
    wanted = (x.float() @ rounded(model[0].weight.float()).T + model[0].bias).relu()
    report = wl.optimize(model, quantize="signs")
    with inductor.interpreted():
        torch.testing.assert_close(model(x), wanted.half())
    assert "relu" in report.as_dict()["replaced"][0]["fusions"]


def test_the_engine_takes_it():
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 64, "max_position_embeddings": 64}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, eos_token_id=None, **sizes)
    torch.manual_seed(0)
    stock = copy.deepcopy(model := transformers.LlamaForCausalLM(config).eval())
    for layer in stock.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.copy_(rounded(layer.weight))
    with wl.Engine(model, quantize="signs", max_batch=1, kv_cache_bytes=2**20) as engine:
        (result,) = engine.generate([[5, 9, 2]], 6)
    assert result.token_ids == stock.generate(torch.tensor([[5, 9, 2]]), max_new_tokens=6)[0, 3:].tolist()

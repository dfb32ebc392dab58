"""wl.optimize on the models that Transformers loads from quantised checkpoints."""

import copy
import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers as hf
from model_zoo import build, calls, check_model
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_gptq import GptqHfQuantizer

import warploom as wl
from warploom.bench import models, quantized
from warploom.cli import model_kernels
from warploom.formats.tensor import PackedTensor, packed_of

pytestmark = pytest.mark.usefixtures("graphs")
with_tool = pytest.mark.skipif(not find_spec("compressed_tensors"), reason="needs compressed-tensors")
CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"


def load(name, device="cpu"):
    return hf.AutoModelForCausalLM.from_pretrained(CHECKPOINTS / name, dtype=torch.bfloat16).to(device)


def dequantized(name, device="cpu"):
    """By the engine's loader, which its own tests hold to the tools."""
    return quantized.load(models.find(str(CHECKPOINTS / name), "bfloat16", quantized=True), device)[0].to(device)


def assert_has_the_values_of(name, model):
    torch.testing.assert_close(model.state_dict(), dequantized(name).state_dict(), atol=0, rtol=0, check_device=False)


def fused(graph):
    return [call for call in calls(graph) if call != "mm"]  # which some releases' rotary embedding is, on a GPU


def tokens(device="cpu"):
    return {"input_ids": torch.randint(64, (2, 7), device=device), "use_cache": False}


@with_tool
def test_the_forecast_for_compressed_tensors_comes_true(device, graphs, on_kernels, tmp_path):
    report = wl.optimize(model := load("ct-w4a16-asym", device))
    assert "8 of 8 linear layers will run" in str(report) and "7 of 8 layers are quantised to w4a16" in str(report)
    check_model(model, dequantized("ct-w4a16-asym", device), tokens(device))
    assert "8 of 8 linear layers run" in str(report) and len(graphs) == 1
    assert fused(graphs[0])[:3] == ["rms+linear3+bias", "linear+bias+residual", "rms+linear2+silu+gate"]
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert_has_the_values_of("ct-w4a16-asym", hf.AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("name", ["ct-mixed", "ct-mxfp4", "ct-fp8-static", "ct-fp8-block"])
@with_tool
def test_the_layers_hold_the_checkpoints_values(name):
    layer = (model := load(name)).model.layers[0].self_attn.q_proj
    wl.optimize(model)
    assert type(layer) is nn.Linear and isinstance(layer.weight, PackedTensor) and "forward" not in vars(layer)
    wanted = dequantized(name).state_dict()
    torch.testing.assert_close({key: model.state_dict()[key] for key in wanted}, wanted, atol=0, rtol=0)


@with_tool
def test_the_layers_of_transformers_own_fp8_kernel(monkeypatch):
    monkeypatch.setattr(CompressedTensorsHfQuantizer, "validate_environment", lambda *_, **__: None)  # it wants a GPU
    monkeypatch.setattr(CompressedTensorsHfQuantizer, "use_fp8_kernel", True, raising=False)
    layer = (model := load("ct-fp8-static")).model.layers[0].mlp.up_proj
    assert type(layer).__name__ == "CompressedTensorsFP8Linear"
    wl.optimize(model)
    assert torch.equal(layer.weight, dequantized("ct-fp8-static").model.layers[0].mlp.up_proj.weight)


@with_tool
def test_compile_traces_the_layers_that_transformers_keeps_packed():
    checkpoint = models.find(str(CHECKPOINTS / "ct-w4a16"), "bfloat16", quantized=True)
    traced, loaded = model_kernels._unwritten(checkpoint, checkpoint.model_class), load("ct-w4a16")
    assert wl.optimize(traced).as_dict()["quantized"] == wl.optimize(loaded).as_dict()["quantized"] != []


@with_tool
def test_a_model_that_has_been_expanded_is_left_and_says_so():
    (model := load("ct-w4a16-asym"))(**tokens())
    report = str(wl.optimize(model))
    assert "0 of 8 linear layers will run" in report and "q_proj is in 16 bits" in report
    assert model.config.quantization_config


@with_tool
def test_an_adapter_and_a_hook_are_kept():
    peft = pytest.importorskip("peft")
    options, both = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False), []
    for model in load("ct-mixed"), dequantized("ct-mixed"):
        model.model.layers[0].mlp.down_proj.register_forward_hook(lambda _, __, output: -output)
        both.append(peft.get_peft_model(model, options).eval())
    assert len(wl.optimize(both[0]).as_dict()["quantized"]) == 7
    both[0].load_state_dict(both[1].state_dict())  # for the adapter
    with torch.compiler.set_stance("force_eager"):
        check_model(*both, tokens())


def as_the_file_had_them(layer, state, prefix, _):
    if prefix + "qzeros" in state:
        state[prefix + "qzeros"] = layer.qzeros - 0x11111111


def gptq_model(kind):
    """As GPTQModel would load it: its layers hold buffers, and their zero points are in version 2."""
    layer_class = type(kind, (nn.Module,), {"__module__": "gptqmodel.nn_modules.qlinear"})
    model, stored = dequantized("gptq"), load_file(CHECKPOINTS / "gptq/model.safetensors")
    for path in [key.removesuffix(".qweight") for key in stored if key.endswith(".qweight")]:
        model.set_submodule(path, layer := layer_class())
        for key in (key for key in stored if key.startswith(f"{path}.")):
            layer.register_buffer(key.rpartition(".")[2], stored[key])
        layer.qzeros += 0x11111111
        layer.register_state_dict_post_hook(as_the_file_had_them)
    settings = json.loads((CHECKPOINTS / "gptq/config.json").read_text())["quantization_config"]
    model.hf_quantizer = object.__new__(GptqHfQuantizer)
    model.config.quantization_config = model.hf_quantizer.quantization_config = hf.GPTQConfig.from_dict(settings)
    return model


def test_gptq_layers_are_taken_and_their_values_cannot_be_replaced():
    model = gptq_model("TorchLinear")
    for _ in range(2):  # before they are taken, and after
        with pytest.raises(ValueError, match="quantize is 'w4a16', but the model's checkpoint is quantised"):
            wl.optimize(model, quantize="w4a16")
        report = wl.optimize(model)
    assert report.as_dict()["unquantized"] == [{"name": "lm_head", "reason": "it was loaded in 16 bits"}]
    model.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match=r"q_proj\.weight: it holds a checkpoint's w4a16"):
        model.load_state_dict({"model.layers.0.self_attn.q_proj.weight": torch.randn(128, 64)}, strict=False)
    assert_has_the_values_of("gptq", copy.deepcopy(model))


@pytest.mark.parametrize(
    "kind, last_layer, why",
    [
        ("MarlinLinear", {}, "is a MarlinLinear; load it with GPTQConfig("),
        ("TorchLinear", {"online_full_had": True}, "its forward has been altered"),
        ("TorchLinear", {"qzeros": torch.zeros(6, 8).int()}, "the configuration says symmetric"),
    ],
)
def test_if_one_layer_cannot_be_taken_all_are_left_with_the_reason(kind, last_layer, why):
    model = gptq_model(kind)
    for name, value in last_layer.items():
        setattr(model.model.layers[0].mlp.down_proj, name, value)
    report = str(wl.optimize(model))
    assert "1 of 8 linear layers will run" in report and why in report
    wl.restore(model)
    assert model.hf_quantizer and type(model.model.layers[0].mlp.up_proj).__name__ == kind


def test_fp8_layers_and_experts(device, tmp_path, monkeypatch, graphs):
    stock = build("mixtral", num_hidden_layers=1, num_local_experts=2, intermediate_size=128)
    stock.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    stock.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    for key in [key for key in stored if key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        stored[f"{key}_scale_inv"] = scale = torch.rand(1, 1) / 64 + 1 / 128
        stored[key] = (stored[key] / scale).to(torch.float8_e4m3fn)
    save_file({key: each.clone() for key, each in stored.items()}, tmp_path / "model.safetensors", {"format": "pt"})
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # it wants a GPU
    model = load(str(tmp_path), device)
    assert type(experts := model.model.layers[0].mlp.experts).__name__ == "FP8Experts"
    report = wl.optimize(model)
    assert type(experts).__name__ == "MixtralExperts" and packed_of(experts.down_proj).format.block == (128, 128)
    assert_has_the_values_of(str(tmp_path), model)
    assert not any(module.training for module in model.modules())
    found, wanted = (each(**inputs).logits for inputs in [tokens(device)] for each in (model, stock.to(device)))
    assert (found - wanted).norm() < 0.15 * wanted.norm()  # both operands are in FP8
    assert fused(graphs[0])[:2] == ["rms+linear3", "linear+residual"]
    assert {row["operator"] for row in report.as_dict()["left"]} <= {None, "norm"}


def test_the_forecast_counts_no_layer_with_another_forward():
    class Own(nn.Linear):
        def forward(self, x):
            return x

    model = nn.Sequential(nn.Linear(8, 8), Own(8, 8), nn.Linear(8, 8)).half()
    model[2].forward = lambda x: x
    report = wl.optimize(model)
    assert "1 of 3 linear layers will run" in str(report)
    model(torch.randn(2, 8).half())
    assert "1 of 3 linear layers run" in str(report)


def test_gpt_oss_gets_its_checkpoints_values_back_by_either_way_in(tmp_path):
    model = build("gpt_oss", num_hidden_layers=1)
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    for key in [key for key in stored if key.endswith("_proj")]:
        experts, columns, rows = stored.pop(key).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        blocks[:, ::2] &= 0xBB  # these have no value above 1.5
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": torch.randint(115, 125, blocks.shape[:-1]).byte()}
    save_file({key: each.clone() for key, each in stored.items()}, tmp_path / "model.safetensors", {"format": "pt"})
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=hf.Mxfp4Config(dequantize=True))
    assert wl.optimize(model, quantize="mxfp4").as_dict()["quantized"] == ["model.layers.0.mlp.experts"]
    assert_has_the_values_of(str(tmp_path), model)

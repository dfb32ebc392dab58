"""wl.optimize with a scheme, and with mixtures of experts."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers as hf
from model_zoo import EXPECTED, WIDTH, build, calls, check_model, example
from test_optimize_generate import LEFT, captures, check_generate, uncompiled_prompts  # noqa: F401  (fixtures)
from torch import nn

import warploom as wl
from warploom.patching.quantized import Quantized, convert

pytestmark = pytest.mark.usefixtures("graphs")


def quantized(name="llama", scheme="w8a16", device="cpu", **changes):
    """With a stock model that has its dequantised weights."""
    model = build(name, device=device, **changes)
    stock = copy.deepcopy(model)
    report = wl.optimize(model, quantize=scheme)
    stock.load_state_dict(model.state_dict())
    return model, stock, report


def block():
    return nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, WIDTH)).bfloat16()


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_quantised_layers_get_the_fusions_of_dense_ones(name, graphs):
    model, stock, report = quantized(name)
    check_model(model, stock, example(name))
    assert calls(graphs[0]) == EXPECTED[name]
    data, tied = report.as_dict(), name != "bert"
    assert data["unquantized"] == [{"name": "lm_head", "reason": "its weight is tied to another module's"}] * tied
    assert set(data["quantized"]) < {"lm_head", *(row["name"] for row in data["replaced"])}
    assert sum("w8a16" in node.args for node in graphs[0].nodes) == sum("linear" in c for c in EXPECTED[name]) - tied
    assert "quantised to w8a16" in str(report) and ("Not quantised" in str(report)) == tied


def test_the_halves_of_one_weight_in_either_order(graphs):
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.both = nn.Linear(WIDTH, 48)

        def forward(self, x):
            up, gate = self.both(x).chunk(2, -1)
            return nn.functional.silu(gate) * up

    model, stock = Gate().bfloat16(), Gate().bfloat16()
    wl.optimize(model, quantize="w8a16")
    stock.load_state_dict(model.state_dict())
    check_model(model, stock, {"x": torch.randn(3, WIDTH).bfloat16()})
    assert calls(graphs[0]) == ["linear2+bias+silu+gate"]


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_generate_replays_its_steps(name, device, captures, on_kernels):  # noqa: F811
    changes = {"num_local_experts": 2} if name == "mixtral" else {}  # both are chosen, so no near tie matters
    model, stock, report = quantized(name, device=device, num_hidden_layers=1, **changes)
    check_generate(model, stock, 5, LEFT)
    assert captures == [3]
    assert [row["name"] for row in report.as_dict()["left"] if row["operator"] != "norm"] == ["model.embed_tokens"]


def test_experts_go_to_warploom_and_come_back(graphs):
    model = build("mixtral", num_hidden_layers=1, num_local_experts=2)
    stock, config, inputs = copy.deepcopy(model), model.config, example("mixtral")
    stock.set_experts_implementation("eager")
    before, report = config._experts_implementation, wl.optimize(model)
    assert (model.config._experts_implementation, config._experts_implementation) == (f"warploom+{before}", before)
    check_model(model, stock, inputs)
    assert {"name": "model.layers.0.mlp.experts", "operator": "moe", "fusions": []} in report.as_dict()["replaced"]
    assert any(node.target is torch.ops.warploom.moe.default for node in graphs[0].nodes)
    wl.restore(model)
    assert model.config is config and config._experts_implementation == before


@pytest.mark.parametrize("former", ["eager", "grouped_mm"])
def test_gradients_go_through_a_models_former_experts(former):
    model = build("mixtral", num_hidden_layers=1, num_local_experts=2)
    model.set_experts_implementation(former)
    stock, inputs = copy.deepcopy(model), example("mixtral")
    wl.optimize(model)
    with torch.enable_grad():
        for each in model, stock:
            each(**inputs).logits.float().square().sum().backward()
    found, wanted = (each.model.layers[0].mlp.experts.down_proj.grad.float() for each in (model, stock))
    assert (found - wanted).norm() < 0.05 * wanted.norm()


def test_experts_of_another_kind_are_left_and_listed():
    model = build("gpt_oss", num_hidden_layers=1)
    before, report = model.config._experts_implementation, wl.optimize(model, quantize="fp8")
    assert model.config._experts_implementation == before and "keeps its experts_implementation" in str(report)
    assert [row["name"] for row in report.as_dict()["unquantized"]] == ["model.layers.0.mlp.experts"]


def test_the_16_bit_weights_are_freed_even_after_compiling():
    model = build("qwen3", num_hidden_layers=1)
    report, prompt = wl.optimize(model), example("qwen3")["input_ids"]
    model.generate(prompt, max_new_tokens=3)
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    weights = [weakref.ref(layer.weight.untyped_storage()) for layer in layers]
    assert wl.optimize(model, quantize="fp8") is report is wl.optimize(model, quantize="fp8") is wl.optimize(model)
    gc.collect()
    assert [weight() for weight in weights] == [None] * 8 and not report.as_dict()["graphs"]
    assert model.generate(prompt, max_new_tokens=3).shape == (2, 10)
    with pytest.raises(ValueError, match="quantised to fp8, and its 16-bit weights are gone"):
        wl.restore(model)
    with pytest.raises(ValueError, match="quantize is 'w8a8', but the model is already quantised to fp8"):
        wl.optimize(model, quantize="w8a8")
    with pytest.raises(ValueError, match=r"wl\.optimize has quantised: pass the original"):
        wl.Engine(model)


def test_lora_and_hooks_are_kept():
    peft = pytest.importorskip("peft")
    options = peft.LoraConfig(target_modules=["q_proj", "gate_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build("llama", num_hidden_layers=1), options).bfloat16().eval()
    model.base_model.model.model.layers[0].mlp.down_proj.register_forward_hook(lambda _, __, output: -output)
    stock, report = copy.deepcopy(model), wl.optimize(model, quantize="w8a16").as_dict()
    assert len(report["quantized"]) == 7 and sum("adapter" in row["reason"] for row in report["unquantized"]) == 4
    stock.load_state_dict(model.state_dict())
    check_model(model, stock, example("llama"))
    with pytest.raises(RuntimeError, match="merge any adapter beforehand"):
        model.merge_and_unload()


def test_a_weight_can_be_read_but_not_written():
    class Reader(nn.Sequential):
        def forward(self, x):
            return x @ self[0].weight.T

    model, x = Reader(*block()), torch.randn(3, WIDTH).bfloat16()
    wanted = wl.quantize(model[0].weight, "fp8").dequantize(torch.bfloat16)
    wl.optimize(model, quantize="fp8")
    assert torch.equal(model[0].weight, wanted)
    torch.testing.assert_close(model(x), x @ wanted.T)
    writes = (
        lambda layer: layer.weight.data.copy_(wanted),
        lambda layer: layer.weight[3].zero_(),
        lambda layer: nn.init.normal_(layer.weight),
        lambda layer: setattr(layer.weight, "data", wanted),
        lambda layer: setattr(layer, "weight", nn.Parameter(wanted)),
    )
    for write in writes:
        with pytest.raises(RuntimeError, match="only load_state_dict can change it"):
            write(model[0])


def test_loading_casting_and_copying():
    model, other, x = block(), block(), torch.randn(3, WIDTH).bfloat16()
    state = copy.deepcopy(other.state_dict())
    for each in model, other:
        wl.optimize(each, quantize="fp8")
    wanted = other(x)
    assert not torch.equal(model(x), wanted)
    model.load_state_dict(state)
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(each(x), wanted) and isinstance(each[0], Quantized)
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"2\.weight".*0\.weight: its shape, \[3, 128\]'):
        model.load_state_dict({"0.weight": x})
    before = other[0]._packed["weight"].dequantize()
    assert model.half()(x.half()).dtype is model.state_dict()["0.weight"].dtype is torch.float16
    assert torch.equal(model[0]._packed["weight"].dequantize(), before)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(x.float()).dtype is torch.bfloat16
    assert model.to("meta")[0]._packed["weight"].device.type == "meta"


@pytest.mark.gpu
def test_a_model_that_is_quantised_on_the_host_moves_to_the_gpu():
    model, stock, x = block(), block(), torch.randn(3, WIDTH, device="cuda").bfloat16()
    wl.optimize(model, quantize="w8a16")
    stock.load_state_dict(model.state_dict())
    launches = wl.stats().launches
    check_model(model.cuda(), stock.cuda(), {"input": x})
    assert wl.stats().launches > launches


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_save_pretrained_writes_the_dequantised_model(name, tmp_path):
    model, stock, _ = quantized(name, "fp8", num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), atol=0, rtol=0)


def test_compare_holds_the_model_to_its_dequantised_weights():
    model, stock, _ = quantized("mixtral", num_hidden_layers=1, num_local_experts=2)
    inputs = example("mixtral")
    found, plain = wl.compare(model, **inputs), (wl.optimize(stock), wl.compare(stock, **inputs))[1]
    assert 0 < found.error < 2 * found.stock_error < 4 * plain.stock_error
    assert "w8a16 weights" in str(found) and found.as_dict().keys() == {"error", "stock_error"}


@pytest.mark.parametrize("scheme", ["w8a8", "fp8"])
def test_one_rows_outlier_leaves_the_other_rows_alone(scheme):
    model, x = block(), torch.randn(2, WIDTH).bfloat16()
    exact = copy.deepcopy(model).float()(x.float())[1]
    wl.optimize(model, quantize=scheme)
    alone = model(x)[1]
    x[0, 5] = 6.6e4
    assert torch.equal(model(x)[1], alone) and (alone - exact).norm() < 0.1 * exact.norm()


def test_a_refusal_changes_nothing():
    model = block()
    with pytest.raises(ValueError, match=r"quantize can do nothing.*0 is left because it is torch\.float32"):
        wl.optimize(copy.deepcopy(model).float(), quantize="fp8")
    model[2].weight[4, 9] = torch.nan
    with pytest.raises(ValueError, match=r"2\.weight\[4, 9\] is nan"):
        wl.optimize(model, quantize="w8a16")
    assert type(model[0]) is nn.Linear and "forward" not in vars(model)


def test_a_second_call_finishes_an_interrupted_one():
    model = block()
    convert(model[0], "fp8")
    assert wl.optimize(model, quantize="fp8").as_dict()["quantized"] == ["0", "2"]


def test_weights_that_were_quantised_in_inference_mode_can_be_loaded():
    model, other = block(), block()
    with torch.inference_mode():
        wl.optimize(model, quantize="fp8")
    model.load_state_dict(other.state_dict())
    assert torch.equal(model[0].weight, wl.quantize(other[0].weight, "fp8").dequantize(torch.bfloat16))

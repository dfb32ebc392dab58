"""wl.optimize with a scheme, and with mixtures of experts."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import transformers as hf
from model_zoo import EXPECTED, WIDTH, build, calls, check_model, example
from test_optimize_generate import LEFT, captures, check_generate, uncompiled_prompts  # noqa: F401  (fixtures)
from torch import nn

import warploom as wl
from warploom.formats.tensor import PackedTensor, packed_of
from warploom.patching.quantized import convert
from warploom.torch_private import inductor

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


@pytest.mark.parametrize(("name", "scheme"), [("llama", "w4a16"), ("gpt2", "w8a16"), ("bert", "w8a16")])
def test_quantised_layers_get_the_fusions_of_dense_ones(name, scheme, graphs):
    model, stock, report = quantized(name, scheme)
    check_model(model, stock, example(name))
    assert calls(graphs[0]) == EXPECTED[name]
    data, tied = report.as_dict(), name != "bert"
    assert data["unquantized"] == [{"name": "lm_head", "reason": "its weight is tied to another module's"}] * tied
    assert set(data["quantized"]) < {"lm_head", *(row["name"] for row in data["replaced"])}
    assert sum(scheme in str(n.args) for n in graphs[0].nodes) == sum("linear" in c for c in EXPECTED[name]) - tied
    assert f"quantised to {scheme}" in str(report) and ("Not quantised" in str(report)) == tied


@pytest.mark.parametrize(
    ("scheme", "rows", "wanted"),
    [
        ("w8a16", 48, "linear2+bias+silu+gate"),
        ("w4a16", 64, "linear2+bias+silu+gate"),
        ("w4a16", 48, "linear+bias"),  # the second half begins inside a strip of 16 rows
    ],
)
def test_the_halves_of_one_weight_in_either_order(scheme, rows, wanted, graphs):
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.both = nn.Linear(WIDTH, rows)

        def forward(self, x):
            up, gate = self.both(x).chunk(2, -1)
            return nn.functional.silu(gate) * up

    model, stock = Gate().bfloat16(), Gate().bfloat16()
    wl.optimize(model, quantize=scheme)
    stock.load_state_dict(model.state_dict())
    check_model(model, stock, {"x": torch.randn(3, WIDTH).bfloat16()})
    assert calls(graphs[0]) == [wanted]


@pytest.mark.parametrize(("name", "scheme"), [("llama", "w8a16"), ("mixtral", "w4a16")])
def test_generate_replays_its_steps(name, scheme, device, captures, on_kernels):  # noqa: F811
    changes = {"num_local_experts": 2} if name == "mixtral" else {}  # both are chosen, so no near tie matters
    model, stock, report = quantized(name, scheme, device=device, num_hidden_layers=1, **changes)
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
    model = build("mixtral", num_hidden_layers=1, hidden_act="relu2")
    before, report = model.config._experts_implementation, wl.optimize(model, quantize="fp8")
    assert model.config._experts_implementation == before and "keeps its experts_implementation" in str(report)
    assert [row["name"] for row in report.as_dict()["unquantized"]] == ["model.layers.0.mlp.experts"]


def test_w4a16_leaves_the_head_in_int8():
    model, _, report = quantized("qwen3", "w4a16", num_hidden_layers=1)
    assert packed_of(model.lm_head.weight).format.name == "w8a16" and wl.optimize(model, quantize="w4a16") is report
    assert "7 of 8 layers are quantised to w4a16.\n1 of 8 layers are quantised to w8a16." in str(report)


def test_mxfp4_takes_only_experts(device, graphs, on_kernels):
    model = build("gpt_oss", device=device, num_hidden_layers=1)
    stock, name = copy.deepcopy(model), "model.layers.0.mlp.experts"
    stock.set_experts_implementation("eager")
    report, experts = wl.optimize(model, quantize="mxfp4"), stock.get_submodule(name)
    for weight in experts.gate_up_proj, experts.down_proj:
        weight.copy_(wl.quantize(weight.mT, "mxfp4").dequantize().mT)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), atol=0, rtol=0, check_device=False)
    check_model(model, stock, example("gpt_oss", device=device))
    data = report.as_dict()
    assert data["quantized"] == [name] and {"name": name, "operator": "moe", "fusions": []} in data["replaced"]
    with pytest.raises(ValueError, match=r"quantize can do nothing.*mxfp4 is only for experts"):
        wl.optimize(block(), quantize="mxfp4")


def test_four_bit_weights_load_their_own_state_unchanged_and_round_any_other():
    model, other = block().half(), block().float()
    wl.optimize(model, quantize="w4a16")
    before = packed_of(model[0].weight).dequantize()
    model.load_state_dict(model.state_dict())
    assert torch.equal(packed_of(model[0].weight).dequantize(), before)
    model.load_state_dict(other.state_dict())
    assert torch.equal(model[0].weight, wl.quantize(other[0].weight.half(), "w4a16").dequantize(torch.float16))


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


def test_a_weight_can_be_read():
    class Reader(nn.Sequential):
        def forward(self, x):
            return x @ self[0].weight.T

    model, x = Reader(*block()), torch.randn(3, WIDTH).bfloat16()
    wanted = wl.quantize(model[0].weight, "fp8").dequantize(torch.bfloat16)
    wl.optimize(model, quantize="fp8")
    assert torch.equal(model[0].weight, wanted)
    torch.testing.assert_close(model(x), x @ wanted.T)


def test_a_view_of_a_weight_can_cross_a_graph_break():
    class Reader(nn.Sequential):
        def forward(self, x):
            weight = self[0].weight.T
            torch._dynamo.graph_break()
            return x @ weight + x @ self[0].weight.data.T

    model, x = Reader(*block()), torch.randn(3, WIDTH).bfloat16()
    wl.optimize(model, quantize="fp8")
    torch.testing.assert_close(model(x), 2 * (x @ model[0].weight.clone().T))


def test_a_write_in_a_compiled_forward_is_refused():
    class Writer(nn.Sequential):
        def forward(self, x):
            self[0].weight[3].zero_()
            return super().forward(x)

    wl.optimize(model := Writer(*block()), quantize="w8a16")
    with pytest.raises(RuntimeError, match="only load_state_dict can change it"):
        model(torch.randn(3, WIDTH).bfloat16())


def test_loading_casting_and_copying():
    model, other, x = block(), block(), torch.randn(3, WIDTH).bfloat16()
    state = copy.deepcopy(other.state_dict())
    for each in model, other:
        wl.optimize(each, quantize="fp8")
    wanted = other(x)
    assert not torch.equal(model(x), wanted)
    model.load_state_dict(state)
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(each(x), wanted) and isinstance(each[0].weight, PackedTensor)
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"2\.weight".*size mismatch for 0\.weight'):
        model.load_state_dict({"0.weight": x})
    before = packed_of(other[0].weight).dequantize()
    assert model.half()(x.half()).dtype is model.state_dict()["0.weight"].dtype is torch.float16
    assert torch.equal(packed_of(model[0].weight).dequantize(), before)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(x.float()).dtype is torch.bfloat16
    assert packed_of(model.to("meta")[0].weight).device.type == "meta"


def test_backward_raises():
    wl.optimize(model := block(), quantize="w8a16")
    with torch.enable_grad(), pytest.raises(RuntimeError, match="have no gradient"):
        model(torch.randn(3, WIDTH).bfloat16()).sum().backward()


def test_a_replaced_weight_is_the_one_that_runs():
    model, other, x = block(), block(), torch.randn(3, WIDTH).bfloat16()
    wl.optimize(model, quantize="w8a16")
    model(x)
    model[0].weight, model[2].weight = other[0].weight, other[2].weight
    model.load_state_dict(other.state_dict())
    check_model(model, other, {"input": x})


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_takes_the_parts_and_follows_each_new_weight(dynamic, monkeypatch):
    class Twice(nn.Sequential):
        def forward(self, x, given):
            return super().forward(x) + self[2](wl.linear(x, self[0].weight) + nn.functional.linear(x, given))

    def counting(graph, inputs, *args, **kwargs):
        wrapped.append(sum(isinstance(each, PackedTensor) for each in inputs))
        return stock(graph, inputs, *args, **kwargs)

    model, other, x = Twice(*block()), block(), torch.randn(3, WIDTH).bfloat16()
    for layer in *model[::2], *other[::2]:
        convert(layer, "w8a16")
    wrapped, stock, given = [], inductor.compile_rewritten, copy.deepcopy(other[0].weight)
    monkeypatch.setattr(inductor, "compile_rewritten", counting)
    compiled = torch.compile(model, backend="warploom", dynamic=dynamic, fullgraph=True)
    for change in (
        lambda: None,
        lambda: setattr(model[0], "weight", other[0].weight),
        lambda: model.load_state_dict(block().state_dict()),
        lambda: model.half().bfloat16(),
    ):
        change()
        torch.testing.assert_close(compiled(x, given), model(x, given), atol=0.02, rtol=0.02)
    assert wrapped == [dynamic]  # an argument of symbolic shape is left to AOTAutograd


def test_a_layer_keeps_its_fusions_beside_an_unquantised_reader_of_its_input(graphs):
    class Pair(nn.Sequential):
        def forward(self, x):
            return self[0](x).relu(), self[1](x), self[2](x).float() * self[3](x).float()

    class Own(nn.Linear): ...

    model = Pair(nn.Linear(WIDTH, 64), Own(WIDTH, 64), Own(WIDTH, 64), nn.Linear(WIDTH, 64)).bfloat16()
    stock = copy.deepcopy(model)
    wl.optimize(model, quantize="w8a16")
    stock.load_state_dict(model.state_dict())
    check_model(model, stock, {"x": torch.randn(3, WIDTH).bfloat16()})
    assert len(calls(graphs[0])) == 4 and "linear+bias+relu" in calls(graphs[0])


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, device):
    model, x = block().to(device), torch.randn(3, WIDTH, device=device).bfloat16()
    for layer in model[::2]:
        convert(layer, "fp8")
    program = torch.export.export(model, (x,), strict=strict)
    torch.export.save(program, file := io.BytesIO())
    for each in program, torch.export.load(io.BytesIO(file.getvalue())), program.run_decompositions({}):
        assert str(each.graph).count("warploom.linear") == 2 and torch.equal(each.module()(x), model(x))


def test_experts_stay_on_their_kernel_whatever_the_model_selects():
    model, stock, _ = quantized("mixtral", num_hidden_layers=1, num_local_experts=2)
    alone = copy.deepcopy(stock.model.layers[0].mlp)
    wl.optimize(alone, quantize="w8a16")
    model.set_experts_implementation("eager")
    for mlp in alone, model.model.layers[0].mlp:
        with torch.enable_grad(), torch.compiler.set_stance("force_eager"):
            result = mlp(torch.randn(1, 3, WIDTH).bfloat16().requires_grad_())
            with pytest.raises(RuntimeError, match="have no gradient"):
                result.sum().backward()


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

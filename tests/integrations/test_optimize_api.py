"""wl.optimize, restore and compare."""

import contextlib
import copy
import functools
import gc
import inspect
import json
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from model_zoo import assert_accurate, build, calls, check_model, check_tokens, example, work
from torch import nn

import warploom as wl
from warploom.patching import patches

pytestmark = pytest.mark.usefixtures("graphs")


def block(dtype=torch.bfloat16):
    return nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64)).to(dtype)


def rows(count=4, dtype=torch.bfloat16):
    return {"input": torch.randn(count, 64).to(dtype)}


def optimised(model):
    stock = copy.deepcopy(model)
    return model, stock, wl.optimize(model)


def by_name(report, side, field):
    return {row["name"]: row[field] for row in report.as_dict()[side]}


def test_report_is_a_forecast_and_then_lists_fusions():
    model, stock, report = optimised(build("llama"))
    assert "15 of 15 linear layers will run" in str(report)
    assert by_name(report, "left", "reason") == {"model.embed_tokens": "warploom has no operator for Embedding"}
    check_model(model, stock, example("llama"))
    fusions = by_name(report, "replaced", "fusions")
    assert fusions["model.layers.1.self_attn.k_proj"] == ["rms norm", "siblings"]
    assert fusions["model.layers.0.mlp.up_proj"] == ["rms norm", "silu", "gate"]
    assert fusions["model.layers.0.mlp.down_proj"] == ["residual"]
    assert fusions["lm_head"] == ["rms norm"]
    assert list(by_name(report, "left", "reason")) == ["model.embed_tokens"]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert json.loads(json.dumps(report.as_dict()))["graphs"] == 1
    assert "model.layers.*.mlp.down_proj" in str(report)


def test_report_says_why_layers_are_left():
    model, _, report = optimised(block(torch.float32))
    assert "torch.float32" in by_name(report, "left", "reason")["1"]
    model(**rows(dtype=torch.float32))
    assert report.as_dict()["replaced"] == []
    model.half()(**rows(dtype=torch.float16))
    assert by_name(report, "replaced", "fusions")["1"] == ["layer norm", "bias", "gelu"]

    wl.configure(disable=["linear"])
    assert "disabled" in by_name(wl.optimize(block()), "left", "reason")["3"]


def test_report_lists_a_layer_that_never_ran():
    model = block()
    model[2].spare = nn.Linear(8, 8).bfloat16()
    report = wl.optimize(model)
    model(**rows())
    assert "no graph" in by_name(report, "left", "reason")["2.spare"]


class Interrupted(nn.Linear):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x).relu()


def test_report_covers_layers_that_share_a_graph(graphs):
    model, stock, report = optimised(nn.Sequential(*[Interrupted(64, 64) for _ in range(3)]).bfloat16())
    check_model(model, stock, rows())
    assert len(graphs) == 1
    assert by_name(report, "replaced", "fusions") == {name: ["bias", "relu"] for name in "012"}


def test_gradients_reach_the_parameters():
    model, inputs = block(), rows()
    stock = copy.deepcopy(model)
    exact = copy.deepcopy(model).float()
    wl.optimize(model)
    with torch.enable_grad():
        for net in model, stock, exact:
            net(inputs["input"].to(net[1].weight.dtype)).sum().backward()
    assert_accurate(*[[parameter.grad for parameter in net.parameters()] for net in (model, stock, exact)])


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({}, {}),
        ({"norm_first": True, "activation": "gelu"}, {"src_key_padding_mask": ~torch.ones(2, 5).tril(2).bool()}),
        ({}, {"src_mask": torch.ones(5, 5).triu(1).bool(), "src_key_padding_mask": torch.eye(2, 5).bool().flip(1)}),
    ],
)
def test_torchs_own_transformer_layer(options, masks):
    layer = nn.TransformerEncoderLayer(64, 2, 96, batch_first=True, **options).eval()
    for vector in (item for item in layer.parameters() if item.dim() == 1):
        vector.add_(torch.randn_like(vector) / 4)
    model, stock, report = optimised(layer.bfloat16())
    check_model(model, stock, {"src": torch.randn(2, 5, 64).bfloat16()} | masks)
    assert "4 of 4 linear layers run" in str(report)


@pytest.mark.parametrize("options", [{"need_weights": False}, {}, {"average_attn_weights": False}])
def test_torchs_own_attention(options):
    model, stock, report = optimised(nn.MultiheadAttention(64, 2, batch_first=True).eval().bfloat16())
    x = torch.randn(2, 5, 64).bfloat16()
    runs = (model, x), (stock, x), (copy.deepcopy(stock).float(), x.float())
    found, *others = (net(x, x, x, **options) for net, x in runs)
    assert_accurate(found, *others)
    assert "2 of 2 linear layers run" in str(report)


class Waits(nn.Linear):
    """Each call on a thread of its own stays inside the model until it is let go."""

    def forward(self, x, entered=None, leave=None):
        if entered:
            entered.set()
            assert leave.wait(60)
        return super().forward(x)


@contextlib.contextmanager
def inside(call):
    events = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(call, *events)
        try:
            assert events[0].wait(60)
            yield
        finally:
            events[1].set()
        result.result()


def test_overlapping_calls_leave_pytorchs_settings_alone():
    def settings():
        config = torch._dynamo.config
        return torch.backends.mha.get_fastpath_enabled(), config.recompile_limit, config.skip_nnmodule_hook_guards

    model, before = optimised(Waits(64, 64).bfloat16())[0], settings()
    call = functools.partial(model, rows()["input"])
    with torch.compiler.set_stance("force_eager"), contextlib.ExitStack() as second:
        with inside(call):
            second.enter_context(inside(call))
        assert torch.backends.mha.get_fastpath_enabled()
    assert settings() == before


def test_compare_and_another_threads_call_exclude_each_other():
    model, x = optimised(Waits(64, 64).bfloat16())[0], rows()["input"]

    def compare(*events):
        with model.register_forward_pre_hook(lambda _, args: (*args, *events)):
            wl.compare(model, x)

    with torch.compiler.set_stance("force_eager"):
        with inside(functools.partial(model, x)), pytest.raises(RuntimeError, match="two threads"):
            wl.compare(model, x)
        with inside(compare), pytest.raises(RuntimeError, match="two threads"):
            model.forward(x)
        assert model(x).dtype is torch.bfloat16


def test_restore_and_optimising_twice(graphs):
    model, inputs = block(), rows()
    before, expected = set(vars(model)), model(**inputs)
    assert wl.optimize(model) is wl.optimize(model)
    model(**inputs)
    wl.restore(model)
    wl.restore(model)
    assert set(vars(model)) == before
    assert torch.equal(model(**inputs), expected)
    assert len(graphs) == 1


def test_a_model_that_shares_the_config_is_untouched(graphs, tmp_path):
    model, inputs = build("llama", num_hidden_layers=1), example("llama")
    other = type(model)(model.config).eval()
    config, keys, signature = model.config.to_dict(), list(model.state_dict()), inspect.signature(model.forward)
    wl.optimize(model)
    other(**inputs)
    assert not graphs
    assert (model.config.to_dict(), list(model.state_dict())) == (config, keys)
    assert inspect.signature(model.forward) == signature
    model.save_pretrained(tmp_path)
    wl.restore(model)
    assert torch.equal(type(model).from_pretrained(tmp_path).lm_head.weight, model.lm_head.weight)


def test_weights_are_read_live(graphs):
    model, stock, _ = optimised(block())
    check_model(model, stock, rows())
    for change in (
        lambda net, new: net.load_state_dict(new.state_dict()),
        lambda net, new: net.load_state_dict(copy.deepcopy(new.state_dict()), assign=True),
        lambda net, new: net[1].weight.data.copy_(new[1].weight),
    ):
        new = block()
        change(model, new)
        change(stock, new)
        check_model(model, stock, rows())
    assert len(graphs) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_weights(graphs, duplicate):
    model, stock, report = optimised(block())
    model(**rows())
    twin = duplicate(model)
    model[1].weight.zero_()
    wl.restore(model)
    check_model(twin, stock, rows())
    assert len(graphs) == 2
    assert wl.optimize(twin) is not report
    assert "1" in by_name(wl.optimize(twin), "replaced", "fusions")


def test_a_dropped_model_is_freed():
    model = block()
    report = wl.optimize(model)
    model(**rows())
    weight = weakref.ref(model[1].weight)
    del model
    gc.collect()
    assert weight() is None
    assert report.as_dict()["graphs"] == 1


def test_hooks_run_even_if_added_later():
    model, stock, _ = optimised(block())
    for place in 1, 3:
        for net in model, stock:
            net[place].register_forward_hook(lambda module, inputs, output: output * 3)
        check_model(model, stock, rows())


def test_replaced_forwards_are_kept():
    model, inputs = block(), rows()
    model[3].forward = lambda x: nn.Linear.forward(model[3], x).flip(0)
    model.forward = outer = lambda input: nn.Sequential.forward(model, input) * 2
    stock = model(**inputs)
    report = wl.optimize(model)
    found = model(**inputs)
    assert "3" in by_name(report, "replaced", "fusions")
    wl.restore(model)
    assert model.forward is outer
    assert_accurate(found, stock, model.float()(inputs["input"].float()))


def test_lora_and_saved_modules():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["model.norm"], init_lora_weights=False)
    config.task_type = "CAUSAL_LM"
    model = peft.get_peft_model(build("llama", num_hidden_layers=1), config).eval()
    model.base_model.model.model.norm.modules_to_save["default"].weight.mul_(2)
    model, stock, report = optimised(model)
    inputs = example("llama")
    check_model(model, stock, inputs)
    assert "base_model.model.model.layers.0.self_attn.q_proj.base_layer" in by_name(report, "replaced", "fusions")
    with model.disable_adapter(), stock.disable_adapter():
        check_model(model, stock, inputs)
    graphs = report.as_dict()["graphs"]
    check_tokens(stock, model.generate(input_ids=inputs["input_ids"], max_new_tokens=1), inputs["input_ids"])
    assert report.as_dict()["graphs"] > graphs


def test_many_models_and_shapes_stay_compiled(graphs):
    for _ in range(10):
        model = nn.Linear(64, 64).bfloat16()
        wl.optimize(model)
        model(**rows())
    assert len(graphs) == 10
    for count in range(5, 30):
        model(**rows(count))
    assert len(graphs) == 11
    for rank in range(9):
        model(torch.ones(2, *[1] * rank, 2, 64).bfloat16())
    assert [calls(graph) for graph in graphs] == [["linear+bias"]] * 20


def test_the_limit_on_graphs_is_announced(monkeypatch):
    monkeypatch.setattr(patches, "GRAPH_LIMIT", 2)
    model, _, report = optimised(nn.Linear(64, 64).bfloat16())
    with torch._dynamo.config.patch(recompile_limit=1):
        model(**rows())
        with pytest.warns(RuntimeWarning, match="compiled 2 times"):
            model(**rows(5))
    assert "compiled 2 times" in str(report)


@pytest.mark.parametrize(("cache", "expected"), [("dynamic", 3), ("static", 2)])
def test_generate_does_not_compile_for_each_token(graphs, cache, expected):
    model, stock, _ = optimised(build("llama", num_hidden_layers=1))
    prompt = example("llama")["input_ids"]
    options = {}
    if cache == "static":  # take the path that a GPU takes
        options["compile_config"] = transformers.CompileConfig(fullgraph=True)
        options["compile_config"]._compile_all_devices = True
    for _ in range(2):
        tokens = model.generate(prompt, max_new_tokens=12, do_sample=False, cache_implementation=cache, **options)
        check_tokens(stock, tokens, prompt)
    assert len(graphs) == expected
    assert calls(graphs[-1])[0] == "rms+linear3"
    assert not {"mm", "addmm"} & {call for graph in graphs for call in calls(graph)}


def test_generate_reaches_the_encoder():
    model, stock, report = optimised(build("t5", num_layers=1))
    prompt = example("t5")["input_ids"]
    check_tokens(stock, model.generate(prompt, max_new_tokens=1, do_sample=False), prompt)
    assert "19 of 19 linear layers run" in str(report)
    assert not [row for row in report.as_dict()["left"] if row["operator"] == "linear"]


def test_a_mask_of_ones_is_dropped_and_padding_is_not(graphs):
    model, stock, _ = optimised(build("bert", num_hidden_layers=1))
    ones = torch.ones(2, 7, dtype=torch.int64)
    for mask in ones, ones.tril(3):
        check_model(model, stock, example("bert") | {"attention_mask": mask})
    found = [
        [name for name in work(graph) if "attention" in name or name in ("key_ranges", "sdpa")] for graph in graphs
    ]
    assert found == [["attention"], ["key_ranges", "masked_attention"]]


def test_compare_measures_both_and_changes_nothing():
    model, stock, _ = optimised(nn.Sequential(nn.BatchNorm1d(64), nn.ReLU(inplace=True), *block()).bfloat16())
    x = rows()["input"]
    state = {name: (tensor.data_ptr(), tensor.clone()) for name, tensor in model.state_dict().items()}
    result = wl.compare(model, x)
    assert model.training
    for name, tensor in model.state_dict().items():
        assert tensor.data_ptr() == state[name][0]
        assert torch.equal(tensor, state[name][1])
    exact = copy.deepcopy(stock).float().eval()(x.float())
    assert result.stock_error == float((stock.eval()(x) - exact).abs().max()) > 0
    assert result.error == float((model.eval()(x) - exact).abs().max())
    assert result.as_dict() == {"error": result.error, "stock_error": result.stock_error}
    assert f"{result.error:.3g}" in str(result)


@pytest.mark.parametrize("strict", [False, True])
def test_an_optimised_model_can_be_exported(strict):
    model, stock, _ = optimised(block())
    x = rows()["input"]
    assert torch.equal(torch.export.export(model, (x,), strict=strict).module()(x), stock(x))


def test_compare_with_tied_weights():
    model = build("llama", num_hidden_layers=1)
    wl.optimize(model)
    with torch.compiler.set_stance("force_eager"):
        result = wl.compare(model, **example("llama"))
    assert 0 < result.error <= 2 * result.stock_error
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.dtype is torch.bfloat16


def test_bad_input():
    model = block()
    for function in wl.optimize, wl.restore, wl.compare:
        with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not a str"):
            function("gpt2")
    with pytest.raises(TypeError, match=r"model came from torch\.compile"):
        wl.optimize(torch.compile(model))
    with pytest.raises(ValueError, match="quantize is 'int4'"):
        wl.optimize(model, quantize="int4")
    with pytest.raises(ValueError, match="not optimised"):
        wl.compare(model, **rows())
    wl.optimize(model[1])
    with pytest.raises(ValueError, match="part '1' is already optimised"):
        wl.optimize(model)


def test_a_config_whose_layers_have_heads_of_their_own_size():
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "vocab_size_per_layer_input": 32}
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma4TextConfig(head_dim=32, global_head_dim=1024, **sizes, **layers)
    model = transformers.Gemma4ForCausalLM(config).bfloat16()
    wl.optimize(model)
    assert model.config._attn_implementation == "warploom+sdpa"

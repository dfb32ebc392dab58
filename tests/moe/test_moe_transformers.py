"""experts_implementation="warploom"."""

import copy
import warnings

import pytest
import torch
import transformers
from moe_oracle import experts, layer, stock_moe
from transformers.integrations import finegrained_fp8
from transformers.integrations.moe import use_experts_implementation
from traps import assert_accurate

import warploom as wl
import warploom.integrations.transformers
from warploom.ops import fallback

SIZES = {"vocab_size": 99, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 64,
         "num_key_value_heads": 2, "intermediate_size": 128, "num_experts_per_tok": 2}  # fmt: skip
CONFIGS = {
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 128},
    "gpt_oss": {"num_local_experts": 8},
}


def build(family, implementation="warploom", **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | CONFIGS[family] | changes)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation).eval()


@pytest.fixture
def reasons(monkeypatch):
    """For each call on a CPU, or the first of each kind on a GPU: None, or why it falls back."""
    seen, has_kernel = [], fallback.has_kernel

    def record(operator, x, plain, **options):
        seen.extend([options.get("fallback_reason")] * (operator == "moe"))
        return has_kernel(operator, x, plain, **options)

    monkeypatch.setattr(fallback, "has_kernel", record)
    monkeypatch.setattr("warploom.ops.dispatch._cache.runners", {})
    monkeypatch.delenv("WARPLOOM_STRICT", raising=False)
    monkeypatch.setattr("warploom.runtime.counters.counters.fallbacks", 0)  # undone for later tests
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", wl.FallbackWarning)
        yield seen


def routed(device, tokens=7):
    call = layer(device, tokens)
    return call["x"], call["ids"], call["weights"]


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("mixtral", {}, None),
        ("qwen3_moe", {}, None),
        ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}, None),
        ("mixtral", {"hidden_act": "relu2"}, "the model's experts have a gate or activation of their own"),
        ("gpt_oss", {}, None),
    ],
)
@torch.no_grad()
def test_a_layer_is_as_accurate_as_stock(device, reasons, family, changes, reason):
    module = build(family, initializer_range=0.1, **changes).model.layers[0].mlp.experts.to(device, torch.bfloat16)
    for bias in (each for each in module.parameters() if each.dim() == 2):
        bias.normal_()
    stock, (x, ids, weights) = copy.deepcopy(module), routed(device)
    stock.config._experts_implementation = "eager"
    weights, before = weights.bfloat16(), wl.stats()
    got = module(x, ids, weights)
    assert_accurate(got, stock(x, ids, weights), stock.double()(x.double(), ids, weights.double()))
    assert reasons == [reason] and wl.stats().fallbacks == bool(reason and x.is_cuda)
    assert (wl.stats().launches > before.launches) == (x.is_cuda and not reason)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_saved_model_loads_and_generates(tmp_path, reasons, family):
    stock, prompt = build(family, "eager"), torch.randint(99, (2, 5))
    stock.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="warploom")
    torch.testing.assert_close(model(prompt).logits, stock(prompt).logits)
    options = {"max_new_tokens": 4, "do_sample": False, "attention_mask": torch.ones_like(prompt)}
    assert torch.equal(model.generate(prompt, **options), stock.generate(prompt, **options))
    assert reasons and not any(reasons)


@pytest.mark.parametrize("activation", ["silu", "relu2"])
@torch.no_grad()
def test_compiles_whole(device, reasons, activation):
    torch.compiler.reset()
    module = build("mixtral", hidden_act=activation).model.layers[0].mlp.to(device, torch.bfloat16)
    x = routed(device)[0][None].clone()
    assert torch.equal(torch.compile(module, backend="aot_eager", fullgraph=True)(x), module(x))
    assert reasons and all(bool(reason) == (activation == "relu2") for reason in reasons)


def test_training_keeps_its_gradients(reasons):
    model, prompt = build("mixtral").train(), torch.randint(99, (2, 5))
    stock = copy.deepcopy(model)
    stock.set_experts_implementation("eager")
    for each in model, stock:
        each(prompt, labels=prompt).loss.backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in stock.parameters()])
    assert set(reasons) == {"the model is training, and the kernels have no gradient"}


def test_a_hook_on_the_activation_is_kept(reasons):
    module = build("mixtral").model.layers[0].mlp.experts
    module.act_fn.register_forward_hook(lambda *arguments: arguments[-1] * 0)
    x, ids, weights = routed("cpu")
    assert not module(x.float(), ids, weights).any() and all(reasons)


def fp8_module(device, **options):
    own = type("Experts", (finegrained_fp8.FP8Experts,), {})
    kind = use_experts_implementation(own, experts_interface=finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS)
    module = kind(build("qwen3_moe", num_hidden_layers=0).config, **{"block_size": (128, 128)} | options)
    return module.to(device).eval()


@torch.no_grad()
def test_a_checkpoints_fp8_experts(device, reasons):
    module, (x, ids, weights) = fp8_module(device), routed(device)
    banks = experts(device, 8, 256, 256, "fp8 blocks"), experts(device, 8, 256, 128, "fp8 blocks")
    for name, bank in zip(("gate_up_proj", "down_proj"), banks, strict=True):
        getattr(module, name).copy_(bank.data)
        getattr(module, f"{name}_scale_inv").copy_(bank.scales)
    expected = (stock_moe(dtype, x, *banks, ids, weights) for dtype in (x.dtype, torch.float64))
    assert_accurate(module(x, ids, weights), *expected)
    assert reasons == [None]


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"block_size": (64, 64)}, "blocks of 128 x 128"), ({"activation_scheme": "static"}, "fixed scales")],
)
def test_other_fp8_experts_keep_their_own_products(reasons, options, reason):
    module, (x, ids, weights), products = fp8_module("cpu", **options), routed("cpu"), []
    # Transformers' own would fetch a kernel from the Hub.
    module.linear = lambda rows, weight, *_, **__: products.append(weight) or rows.new_ones(len(rows), len(weight))
    torch.testing.assert_close(module(x, ids, weights), torch.ones_like(x))
    assert len(products) == 2 * len(ids.unique()) and reason in reasons[0]

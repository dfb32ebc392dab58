"""Quantised models, FP8 checkpoints and mixtures of experts, against Transformers on the dequantised weights."""

import contextlib
import copy
import gc
import json
import weakref
from functools import partial

import pytest
import torch
import transformers
from engine_helpers import engine_for, ids, loaded, page_bytes, tiny
from engine_logits import NEW, PROMPTS, SEEDS, generate_with_logits, model_of, stock_logits
from safetensors.torch import load_file, save_file
from test_engine_local_ranks import local_ranks, results_of

import warploom as wl
from warploom.engine.queues import Queue
from warploom.engine.runner import Runner, Sizes
from warploom.engine.startup import kernels_for
from warploom.formats.blockwise import FP8_BLOCKWISE
from warploom.formats.packed import format_of
from warploom.models.checkpoint import Checkpoint
from warploom.models.decoder import Decoder, ShardedDecoder
from warploom.runtime.plan import dry_run
from warploom.runtime.target import H100

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
QWEN = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "mlp_only_layers": [0]}
MIXTURES = {
    "mixtral": partial(tiny, "mixtral", num_local_experts=4, sliding_window=24),
    "qwen3_moe": partial(tiny, "qwen3_moe", **QWEN, norm_topk_prob=True),
    "unnormalised": partial(tiny, "qwen3_moe", **QWEN, norm_topk_prob=False, use_sliding_window=True, sliding_window=9),
}


def made(name):
    return MIXTURES[name]() if name in MIXTURES else model_of(name)


def is_matrix(name):
    return "proj" in name and not name.endswith("bias")


def dequantized(model, scheme):
    """With the values that the engine should run: the head's are rounded, and a tied embedding's are not."""
    model = copy.deepcopy(model)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for name, weight in model.named_parameters():
        own = {"w4a16": "w8a16", "mxfp4": None}.get(scheme, scheme) if name == "lm_head.weight" else scheme
        if own and (is_matrix(name) or name == "lm_head.weight") and (own != "mxfp4" or "experts" in name):
            weight.data = wl.quantize(weight, own).dequantize()
    return model.float()


def as_stock_would(exact, dtype, scheme):
    """In `dtype`, with the activations rounded as the scheme says."""
    model = copy.deepcopy(exact)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)

    def rounded(_, given):
        x, *rest = given
        return wl.quantize(x.flatten(0, -2), scheme).dequantize(dtype).view_as(x), *rest

    for name, module in model.named_modules():
        if scheme in ("w8a8", "fp8") and name.endswith(("proj", "experts", "lm_head")):
            module.register_forward_pre_hook(rounded)
    return model


def assert_near(logits, tokens, exact, dtype, scheme):
    """By the typical position's worst logit, since a near tie in a router sends a few tokens elsewhere in either."""
    wanted = stock_logits(exact, tokens)
    stock = stock_logits(as_stock_would(exact, dtype, scheme), tokens)
    error, stock_error = ((each.cpu() - wanted).abs().amax(-1).quantile(0.75) for each in (logits, stock))
    assert error <= 2 * stock_error + 1e-4 < wanted.std()


def by_name(folder):
    def run(model, **options):
        sizes = {"max_batch": 4, "max_step_tokens": 64, "kv_cache_bytes": 64 * page_bytes(model)}
        with wl.Engine(Checkpoint(str(folder), dtype=model.dtype), **sizes | options) as engine:
            return ids(engine.generate(PROMPTS, NEW, seed=SEEDS)), engine._model

    return run


@pytest.fixture
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(
    "name, scheme",
    [*((name, None) for name in MIXTURES), *((name, "w8a16") for name in ("llama", "biases")), ("mixtral", "w4a16")],
)
def test_fp32_logits_equal_transformers(name, scheme, monkeypatch):
    model = made(name)
    tokens, logits, _ = generate_with_logits(model, monkeypatch, quantize=scheme)
    torch.testing.assert_close(logits, stock_logits(dequantized(model, scheme), tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name, scheme",
    [("llama", "w8a16"), ("llama", "w8a8"), ("qwen3_moe", None), ("qwen3_moe", "fp8"), ("qwen3_moe", "w4a16")],
)
def test_bf16_is_as_near_as_stock(name, scheme, device, monkeypatch):
    model, fallbacks = made(name), wl.stats().fallbacks
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    exact = dequantized(model, scheme)
    tokens, logits, _ = generate_with_logits(model.to(device), monkeypatch, quantize=scheme, max_step_tokens=16)
    assert_near(logits, tokens, exact, torch.bfloat16, scheme)
    assert wl.stats().fallbacks == fallbacks


def test_a_quantised_engine_is_a_snapshot_that_lets_the_model_go():
    model = model_of("llama").bfloat16()
    state, dense = copy.deepcopy(model.state_dict()), loaded(model).step_bytes(1)
    with engine_for(model, quantize="w8a16") as engine:
        torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
        before, weights = ids(engine.generate(PROMPTS[2:3], 4)), list(map(weakref.ref, model.parameters()))
        model.load_state_dict({name: values.flip(0) for name, values in state.items()})
        del model
        gc.collect()
        assert not any(weight() is not None for weight in weights)
        assert ids(engine.generate(PROMPTS[2:3], 4)) == before
        assert 0.5 * dense < engine._model.step_bytes(1) < 0.52 * dense


def test_a_step_reads_only_the_experts_that_are_chosen():
    model = made("mixtral")
    experts = sum(weight.nbytes for name, weight in model.named_parameters() if "experts" in name)
    assert loaded(model).step_bytes(1000) - loaded(model).step_bytes(1) == pytest.approx(experts * (1 - 2 / 4))


def test_a_weight_that_is_not_finite_is_named():
    model = tiny()
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] = torch.inf
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight.*\[3, 5\] is inf"):
        wl.Engine(model, quantize="fp8")
    model = made("mixtral")
    model.model.layers[0].mlp.gate.weight.data[1, 2] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.gate\.weight\[1, 2\] is nan"):
        wl.Engine(model, quantize="fp8")


@pytest.mark.parametrize("old, new", [("model.", ""), ("model.", "model.model."), ("model.embed_tokens", "lm_head")])
def test_other_names_that_transformers_loads(old, new, tmp_path, on_the_cpu):
    model, path = tiny(num_hidden_layers=1, tie_word_embeddings=True), tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path)
    save_file({key.replace(old, new): values.clone() for key, values in load_file(path).items()}, path)
    with wl.Engine(tmp_path, quantize="w8a16", max_batch=1) as named, engine_for(model, quantize="w8a16") as live:
        assert ids(named.generate(PROMPTS[2:3], 4)) == ids(live.generate(PROMPTS[2:3], 4))


@pytest.mark.parametrize("name, fused", [("llama", False), ("mixtral", False), ("qwen3_moe", False), ("mixtral", True)])
def test_a_name_is_quantised_one_weight_at_a_time(name, fused, tmp_path, monkeypatch, on_the_cpu):
    model, read, alive = made(name), Checkpoint.read, []
    model.generation_config.eos_token_id = [511]
    model.save_pretrained(tmp_path, max_shard_size="900KB", save_original_format=not fused)
    keys = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert any(key.endswith("gate_up_proj") for key in keys) == fused

    def watched(self, param):
        assert not any(weight() is not None for large, weight in alive if large)
        alive.append((param.quantizable, weakref.ref(weight := read(self, param))))
        return weight

    monkeypatch.setattr(Checkpoint, "read", watched)
    with wl.Engine(tmp_path, quantize="fp8", max_batch=1) as named, engine_for(model, quantize="fp8") as live:
        ours, theirs = (engine._model.weights for engine in (named, live))
        assert named._inputs.eos == {511} and len(alive) == len(list(model.parameters()))
        assert ids(named.generate(PROMPTS[2:3], 4)) == ids(live.generate(PROMPTS[2:3], 4))
    assert ours.keys() == theirs.keys()
    for path, weight in ours.items():
        assert isinstance(weight, torch.Tensor) != (is_matrix(path) or path == "lm_head.weight")
        pair = [each if isinstance(each, torch.Tensor) else each.dequantize() for each in (weight, theirs[path])]
        assert torch.equal(*pair)


def save_fp8(model, folder, kept=(), fused=False):
    """As the published checkpoints are laid out. Returns the model that it stands for."""
    model.save_pretrained(folder / "exact", save_original_format=not fused)
    stored, exact = {}, {key: t.clone() for key, t in load_file(folder / "exact/model.safetensors").items()}
    for key, weight in exact.items():
        stored[key] = weight
        if weight.ndim > 1 and ("proj" in key or "experts" in key) and not key.endswith(kept):
            blocks = [*weight.shape[:-2], *(-(-size // 128) for size in weight.shape[-2:])]
            scales = weight.abs().max() / 448 * (1 + 3 * torch.rand(blocks))
            spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., : weight.shape[-2], :]
            spread = spread[..., : weight.shape[-1]]
            stored[key], stored[key + "_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            exact[key] = stored[key].float() * spread
    save_file(exact, folder / "exact/model.safetensors")
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "exact/config.json").read_text())
    config["quantization_config"] = FP8 | {"modules_to_not_convert": ["lm_head", *kept]}
    (folder / "config.json").write_text(json.dumps(config))
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "exact")


def test_an_fp8_checkpoint_runs_as_it_is(device, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    exact, fallbacks = save_fp8(made("qwen3_moe"), tmp_path), wl.stats().fallbacks
    like = copy.deepcopy(exact).to(device, torch.bfloat16)
    tokens, logits, model = generate_with_logits(like, monkeypatch, by_name(tmp_path), max_step_tokens=16)
    assert_near(logits, tokens, exact, torch.bfloat16, "fp8")
    assert wl.stats().fallbacks == fallbacks
    for path, weight in model.weights.items():
        assert format_of(weight) is (FP8_BLOCKWISE if is_matrix(path) else None)
        if is_matrix(path):
            assert torch.equal(weight.dequantize().cpu(), exact.get_parameter(path))


@pytest.mark.parametrize(
    "options, kept, fused",
    [({}, ("k_proj.weight", "1.w2.weight"), False), ({"intermediate_size": 200}, (), False), ({}, (), True)],
)
def test_fp8_checkpoints_of_other_shapes(options, kept, fused, tmp_path, monkeypatch, on_the_cpu):
    exact = save_fp8(tiny("mixtral", num_local_experts=2, num_hidden_layers=1, **options), tmp_path, kept, fused)
    with contextlib.nullcontext() if fused else pytest.warns(match=r"experts\.\w+ runs in torch\.float32"):
        tokens, logits, model = generate_with_logits(exact, monkeypatch, by_name(tmp_path), quantize="fp8")
    assert_near(logits, tokens, exact, torch.float32, "fp8")
    for path, weight in model.weights.items():
        assert torch.equal(
            weight if isinstance(weight, torch.Tensor) else weight.dequantize(), exact.get_parameter(path)
        )


UP = "model.layers.0.mlp.up_proj.weight"
BAD_CHECKPOINTS = {
    r"weight_block_size is \[64, 64\]": lambda config, _: config.update(weight_block_size=[64, 64]),
    r"input_scale or .* is missing": lambda config, _: config.update(activation_scheme="static"),
    "quant_method is 'hqq'": lambda config, _: config.update(quant_method="hqq"),
    r"up_proj\.weight_scale_inv is missing": lambda _, t: t.pop(UP + "_scale_inv"),
    r"up_proj\.weight_scale_inv has shape \[1\]": lambda _, tensors: tensors.update({UP + "_scale_inv": torch.ones(1)}),
    r"up_proj\.weight_scale_inv\[0, 0\] is nan": lambda _, tensors: tensors[UP + "_scale_inv"].fill_(torch.nan),
    r"up_proj\.weight has shape \[8, 128\]": lambda _, tensors: tensors.update({UP: tensors[UP][:8]}),
    r"up_proj\.weight is missing": lambda _, tensors: tensors.pop(UP),
    r"up_proj\.weight_zero": lambda _, tensors: tensors.update({UP + "_zero": torch.ones(1)}),
}


def test_bad_checkpoints_are_refused_by_name(tmp_path):
    save_fp8(tiny(num_hidden_layers=1), tmp_path)
    with pytest.raises(ValueError, match=r"quantize is 'w8a16', but .* is already in fp8"):
        wl.Engine(tmp_path, quantize="w8a16")
    text, path = (tmp_path / "config.json").read_text(), tmp_path / "model.safetensors"
    good = {key: values.clone() for key, values in load_file(path).items()}
    for message, spoil in BAD_CHECKPOINTS.items():
        config, tensors = json.loads(text), copy.deepcopy(good)
        spoil(config["quantization_config"], tensors)
        (tmp_path / "config.json").write_text(json.dumps(config))
        save_file(tensors, path)
        with pytest.raises(ValueError, match=message):
            wl.Engine(tmp_path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"cannot load the weights.*model\.safetensors"):
        wl.Engine(tmp_path)
    path.unlink()
    with pytest.raises(OSError, match=r"neither model\.safetensors"):
        wl.Engine(tmp_path)


@pytest.mark.parametrize("scheme, ranks", [("w8a16", 1), ("fp8", 3)])
def test_the_kernels_are_all_found_ahead(scheme, ranks):
    model = tiny("qwen3_moe", **QWEN | {"mlp_only_layers": [1]}, num_hidden_layers=3).bfloat16()
    part, sizes = loaded(model, ranks - 1, ranks, scheme), Sizes(8, 128, 2, 32)
    decoder = (ShardedDecoder if ranks > 1 else Decoder)(part, 128)
    with dry_run(H100, every_size=False) as launched:
        for program in Runner(decoder, sizes, Queue()).programs().values():
            program()
    assert launched and kernels_for(part, sizes, H100) == launched


def test_mxfp4_needs_experts():
    with pytest.raises(ValueError, match="'mxfp4', which is for experts, but the model has none"):
        wl.Engine(tiny(), quantize="mxfp4")


def test_every_rank_needs_an_expert():
    with pytest.raises(ValueError, match="3 ranks, but the model's num_local_experts is 2"):
        loaded(tiny("mixtral", num_local_experts=2), 0, 3)


def on_ranks(count, source=None, **options):
    def run(model):
        sizes = {"max_batch": 5, "max_step_tokens": 16, "kv_cache_bytes": 64 * page_bytes(model)} | options
        with contextlib.ExitStack() as stack:
            ranks, calls = local_ranks(model.device.type, count), list(zip(PROMPTS, SEEDS, strict=True))
            engines = [stack.enter_context(wl.Engine(source or model, group=rank, **sizes)) for rank in ranks]
            requests = [[engine.submit(prompt, NEW, seed=seed) for prompt, seed in calls] for engine in engines]
            return ids(map(results_of, zip(*requests, strict=True))), None

    return run


@pytest.mark.parametrize(
    "name, scheme", [("unnormalised", None), ("mixtral", "w8a16"), ("biases", "w4a16"), ("qwen3_moe", "mxfp4")]
)
def test_three_ranks_with_unequal_shares(name, scheme, monkeypatch):
    model = made(name)
    tokens, logits, _ = generate_with_logits(model, monkeypatch, on_ranks(3, quantize=scheme, max_step_tokens=128))
    torch.testing.assert_close(logits, stock_logits(dequantized(model, scheme), tokens), atol=1e-4, rtol=0)


def test_ranks_whose_heads_cut_through_a_checkpoints_blocks(tmp_path, monkeypatch):
    exact = save_fp8(tiny("qwen3_moe", **QWEN, intermediate_size=448), tmp_path)
    tokens, logits, _ = generate_with_logits(exact, monkeypatch, on_ranks(3, tmp_path, max_step_tokens=128))
    assert_near(logits, tokens, exact, torch.float32, "fp8")


@pytest.mark.gpu
def test_local_ranks_share_out_quantised_experts(monkeypatch):
    model = made("mixtral")
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    exact = dequantized(model, "w8a16")
    tokens, logits, _ = generate_with_logits(model.cuda(), monkeypatch, on_ranks(2, quantize="w8a16"))
    assert_near(logits, tokens, exact, torch.bfloat16, "w8a16")


def test_ranks_must_agree_on_the_scheme():
    first, second = local_ranks("cpu", 2)
    with engine_for(tiny(), group=first, quantize="fp8"), pytest.raises(ValueError, match="differ in quantize"):
        engine_for(tiny(), group=second, quantize="w8a8")

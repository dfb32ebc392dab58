"""Quantised checkpoints: tiny ones that the real tools wrote, others derived from them, and bad ones."""

import contextlib
import json
import re
import shutil
from functools import cache
from pathlib import Path

import engine_families
import engine_logits
import pytest
import torch
import transformers
from engine_helpers import ids, loaded, whole_prompt
from safetensors.torch import load_file, save_file
from test_engine_local_ranks import local_ranks, results_of
from test_engine_quantized import as_stock_would

import warploom as wl
from warploom.formats.packed import format_of, parts_of
from warploom.models import files
from warploom.models.checkpoint import Checkpoint
from warploom.models.decoder import Decoder
from warploom.models.loader import load
from warploom.models.shard import Shard
from warploom.models.weights import dequantized

FOLDER = Path(__file__).parents[1] / "checkpoints"
SCHEMES = dict.fromkeys(["gptq", "gptq-dynamic", "gptq-act-order", "awq"], "w4a16")
SCHEMES |= dict.fromkeys(["ct-w4a16", "ct-w4a16-asym", "ct-act-order"], "w4a16")
SCHEMES |= dict.fromkeys(["fp8-block", "ct-fp8-static", "ct-fp8-dynamic", "ct-fp8-block", "modelopt"], "fp8")
SCHEMES |= {"ct-mxfp4": "mxfp4", "ct-w8a8": "w8a8", "ct-mixed": "w4a16 w8a16"}
LAYER = "model.layers.0."
Q, UP, EXPERT = LAYER + "self_attn.q_proj.", LAYER + "mlp.up_proj.", LAYER + "mlp.experts.1.up_proj."
ONES = 0x11111111


def dense_weights(folder):
    return {name: dequantized(weight, torch.float32) for name, weight in loaded(folder).weights.items()}


@cache
def exact(name):
    """Transformers' model with the values that we read, which must give the logits of those that the tool reads."""
    config, expected = transformers.AutoConfig.from_pretrained(FOLDER / name), torch.load(FOLDER / name / "expected.pt")
    del config.quantization_config
    config.tie_word_embeddings = False
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    model.load_state_dict(dense_weights(FOLDER / name))
    torch.testing.assert_close(model(expected["tokens"][None]).logits[0], expected["logits"], atol=1e-5, rtol=0)
    return model, expected["tokens"], expected["logits"]


@torch.inference_mode()
def logits_of(model, tokens):
    decoder = Decoder(model, len(tokens))
    hidden = decoder.embedding.new_empty(len(tokens), decoder.embedding.shape[1])
    with model.device:
        batch = whole_prompt(decoder, tokens.to(model.device))
    decoder(batch, hidden)
    return decoder.logits(hidden).float().cpu()


def assert_near(logits, wanted, stock):
    """By the typical position's worst logit, since a near tie in a router sends a few tokens elsewhere in either."""
    error, stock_error = ((each.cpu() - wanted).abs().amax(-1).quantile(0.75) for each in (logits, stock))
    assert error <= 2 * stock_error + 1e-4 < wanted.std()


def on(device, name):
    return load(Checkpoint(str(FOLDER / name), torch.empty(0, device=device).device), Shard(), None)


def cases(on_the_cpu, on_a_gpu):
    """Few on a GPU, since each compiles kernels of its own."""
    return [(name, "cpu") for name in on_the_cpu] + [
        pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in on_a_gpu
    ]


@pytest.mark.parametrize("name, device", cases(SCHEMES, ["gptq-dynamic", "ct-mixed", "modelopt"]))
def test_a_tools_checkpoint_gives_the_logits_of_its_own_weights(name, device):
    (stock, tokens, wanted), model, fallbacks = exact(name), on(device, name), wl.stats().fallbacks
    assert_near(logits_of(model, tokens), wanted, as_stock_would(stock, model.dtype, SCHEMES[name])(tokens[None])[0][0])
    assert wl.stats().fallbacks == fallbacks


@pytest.mark.parametrize("name", SCHEMES)
def test_the_tools_values_stay_packed(name, device):
    stock, model = exact(name)[0], on(device, name)
    packed = {path: weight for path, weight in model.weights.items() if format_of(weight)}
    assert {weight.format.scheme for weight in packed.values()} == set(SCHEMES[name].split())
    assert all(weight.dequantize().cpu().equal(stock.get_parameter(path)) for path, weight in packed.items())
    others = {"gptq-dynamic": {LAYER + "self_attn.k_proj.weight"}, "gptq-act-order": {"lm_head.weight"}}.get(
        name, set()
    )
    assert packed.keys() == {path for path in model.weights if re.search(r"proj(\.weight)?$", path)} ^ others


@pytest.mark.parametrize(
    "name, device",
    cases(["gptq-dynamic", "gptq-act-order", "ct-act-order", "ct-mxfp4", "ct-mixed", "modelopt"], ["gptq-act-order"]),
)
def test_two_ranks(name, device, monkeypatch):
    stock, tokens, _ = exact(name)
    prompts, new = [tokens.tolist(), tokens[:3].tolist()], 6
    monkeypatch.setattr(engine_logits, "PROMPTS", prompts), monkeypatch.setattr(engine_logits, "NEW", new)
    like = as_stock_would(stock, torch.bfloat16 if device == "cuda" else torch.float32, SCHEMES[name]).to(device)

    def run(_):
        with contextlib.ExitStack() as stack:
            sizes, ranks = {"max_batch": 1, "max_step_tokens": 16}, local_ranks(device, 2)
            engines = [stack.enter_context(wl.Engine(FOLDER / name, group=rank, **sizes)) for rank in ranks]
            requests = [[engine.submit(each, new, seed=n + 1) for n, each in enumerate(prompts)] for engine in engines]
            return ids(map(results_of, zip(*requests, strict=True))), None

    answers, logits, _ = engine_logits.generate_with_logits(like, monkeypatch, run)
    assert_near(logits, *(engine_logits.stock_logits(each, answers) for each in (stock, like)))


def test_siblings_in_one_activation_order_are_joined_and_held_once():
    model = loaded(FOLDER / "gptq-act-order")
    Decoder(model, 1)
    q, k, v = (parts_of(model.weights[f"{LAYER}self_attn.{name}_proj.weight"]) for name in "qkv")
    assert all(len({part.untyped_storage().data_ptr() for part in parts}) == 1 for parts in zip(q, k, v, strict=True))


@contextlib.contextmanager
def editing(name, folder):
    """Writes a copy of a checkpoint, once its quantization_config and its tensors have been changed."""
    config, tensors = (
        json.loads((FOLDER / name / "config.json").read_text()),
        load_file(FOLDER / name / "model.safetensors"),
    )
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    yield config["quantization_config"], tensors
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value != {}}))
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")


def assert_same(folder, name):
    torch.testing.assert_close(dense_weights(folder), dict(exact(name)[0].state_dict()), atol=0, rtol=0)


def nibbles(words):
    return (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2)


@pytest.mark.parametrize("version, taken", [("gptq", ONES), ("gptq_v2", 0)])
def test_both_versions_of_gptq_keep_every_zero_point(version, taken, tmp_path):
    with editing("gptq-act-order", tmp_path) as (settings, tensors):
        settings["checkpoint_format"] = version
        zeros = torch.randint_like(tensors[UP + "qzeros"], -(2**31), 2**31)
        tensors[UP + "qzeros"], groups = zeros - taken, tensors[UP + "g_idx"]
    wanted = (nibbles(tensors[UP + "qweight"].T) - nibbles(zeros)[groups].T) * tensors[UP + "scales"][groups].T.float()
    assert 0 in nibbles(zeros) and dense_weights(tmp_path)[UP + "weight"].equal(wanted)


def test_symmetric_zero_points_as_qwen3_5_stores_them(tmp_path):
    with editing("gptq", tmp_path) as (_, tensors):
        tensors |= {key: zeros + ONES for key, zeros in tensors.items() if key.endswith("qzeros")}
    assert_same(tmp_path, "gptq")


def test_llm_compressors_zero_points_for_the_cache_are_passed_over(tmp_path):
    with editing("ct-fp8-static", tmp_path) as (_, tensors):
        tensors |= {f"{LAYER}self_attn.{each}_zero_point": torch.zeros(1).to(torch.float8_e4m3fn) for each in "qkv"}
    assert_same(tmp_path, "ct-fp8-static")


def test_awq_keeps_a_zero_point_of_0(tmp_path):
    with editing("awq", tmp_path) as (_, tensors):
        tensors[Q + "qzeros"].zero_(), tensors[Q + "qweight"].fill_(0x76543210), tensors[Q + "scales"].fill_(1)
    assert dense_weights(tmp_path)[Q + "weight"][:8, 5].tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


@pytest.mark.parametrize("name, key", [("awq", "modules_to_not_convert"), ("ct-w4a16", "ignore")])
@pytest.mark.parametrize("listed", [False, True])
def test_experts_that_are_left_in_16_bits(name, key, listed, tmp_path):
    stock = exact(name)[0].model.layers[0].mlp.experts
    with editing(name, tmp_path) as (settings, tensors):
        for each in [each for each in tensors if "experts" in each]:
            del tensors[each]
        for index, (gate_up, down) in enumerate(zip(stock.gate_up_proj, stock.down_proj, strict=True)):
            for part, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
                tensors[f"{LAYER}mlp.experts.{index}.{part}_proj.weight"] = weight.clone()
                settings[key] += [f"{LAYER}mlp.experts.{index}.{part}_proj"] * listed
    assert_same(tmp_path, name)


@pytest.mark.parametrize(
    "name, method, file",
    [("gptq-dynamic", "gptq", "quantize_config.json"), ("awq", "awq", "quant_config.json")],
)
def test_settings_in_the_tools_own_file(name, method, file, tmp_path):
    with editing(name, tmp_path) as (settings, _):
        assert settings.pop("quant_method") == method
        (tmp_path / file).write_text(json.dumps(settings, indent=1), newline="\r\n")
        settings.clear()
    assert_same(tmp_path, name)
    (tmp_path / file).write_text("{")
    with pytest.raises(ValueError, match=f"{file} is damaged"):
        loaded(tmp_path)


@pytest.mark.parametrize("name", ["checkpoint_format", "format"])
def test_the_version_of_gptq_may_be_in_either_file_but_must_not_differ(name, tmp_path):
    with editing("gptq-act-order", tmp_path) as (settings, tensors):
        tensors |= {key: zeros + ONES for key, zeros in tensors.items() if key.endswith("qzeros")}
        settings["checkpoint_format"] = None
    (tmp_path / "quantize_config.json").write_text(json.dumps({name: "GPTQ_V2"}))
    assert_same(tmp_path, "gptq-act-order")
    with editing("gptq-act-order", tmp_path) as (settings, _):
        settings.update({"checkpoint_format": None, name: "gptq"})
    with pytest.raises(ValueError, match=r"disagree.*gptq_v2"):
        loaded(tmp_path)


def test_either_of_modelopts_files_is_enough(tmp_path):
    with editing("modelopt", tmp_path):
        pass
    assert_same(tmp_path, "modelopt")
    with editing("modelopt", tmp_path) as (settings, _):
        settings.clear()
    shutil.copy(FOLDER / "modelopt/hf_quant_config.json", tmp_path)
    assert_same(tmp_path, "modelopt")


@pytest.mark.parametrize(
    "changes, renames",
    [
        ({"activation_scheme": "STATIC", "ignored_layers": ["lm_head"]}, {"k_proj.k_scale": "k_scale"}),
        (
            {"activation_scheme": "static", "weight_block_size": None},
            {"weight_scale": "weight_scale_inv", "input_scale": "activation_scale"},
        ),
    ],
)
def test_fp8_with_a_scale_for_each_tensor(changes, renames, tmp_path):
    with editing("modelopt", tmp_path) as (settings, tensors):
        settings.clear(), settings.update(changes, quant_method="fp8")
        for old, new in renames.items():
            tensors |= {key.replace(old, new): tensors.pop(key) for key in list(tensors) if old in key}
    assert_same(tmp_path, "modelopt")


def test_autogptqs_biases_of_zero_are_passed_over(tmp_path):
    with editing("gptq", tmp_path) as (_, tensors):
        tensors[UP + "bias"] = torch.zeros(192).half()
    assert_same(tmp_path, "gptq")


def test_modelopts_scales_for_each_row(tmp_path):
    with editing("ct-fp8-dynamic", tmp_path) as (settings, tensors):
        settings.clear(), settings.update(quant_method="modelopt", quant_algo="FP8_PER_CHANNEL_PER_TOKEN")
        tensors |= {key: scales.flatten() for key, scales in tensors.items() if key.endswith("weight_scale")}
    assert_same(tmp_path, "ct-fp8-dynamic")


@pytest.mark.parametrize("name", ["phi3", "mixtral", "gemma3"])
def test_every_matrix_of_a_family_in_gptq(name, tmp_path):
    """Routers and heads too, with a last group that is short, and under the names that the files have."""
    model, quantized, tokens = engine_families.model_of(name), {}, torch.arange(2, 20)
    model.save_pretrained(tmp_path)
    stored = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    for key, weight in stored.items():
        if weight.ndim != 2 or not key.endswith(".weight") or "embed" in key or weight.shape[1] % 8:
            quantized[key] = weight
            continue
        (rows, columns), groups = weight.shape, torch.arange(weight.shape[1]) // 96
        words = torch.randint(-(2**31), 2**31, (columns // 8, rows), dtype=torch.int32)
        zeros = torch.randint(-(2**31), 2**31, (groups[-1] + 1, -(-rows // 8)), dtype=torch.int32)
        scales = (torch.rand(groups[-1] + 1, rows) / 50).half()
        stored[key] = (nibbles(words.T) - nibbles(zeros)[groups, :rows].T) * scales[groups].T.float()
        quantized |= {
            key[:-6] + role: each for role, each in {"qweight": words, "qzeros": zeros, "scales": scales}.items()
        }
    save_file({key: tensor.contiguous() for key, tensor in stored.items()}, tmp_path / "model.safetensors")
    wanted = logits_of(loaded(tmp_path), tokens)
    save_file(quantized, tmp_path / "model.safetensors")
    left = {r"-:.*experts\.\d\.gate": {}} if name == "mixtral" else {}  # its files call them w1
    settings = {"bits": 4, "group_size": 96, "sym": False, "format": "gptq_v2", "dynamic": left}
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    torch.testing.assert_close(logits_of(loaded(tmp_path), tokens), wanted, atol=1e-4, rtol=0)


def weights_with(**changes):
    return lambda settings, _: settings["config_groups"]["group_0"]["weights"].update(changes)


def setting(**changes):
    return lambda settings, _: settings.update(changes)


def without(key):
    return lambda _, tensors: tensors.pop(key)


def filled(key, value):
    return lambda _, tensors: tensors[key].fill_(value)


def replaced(key, function):
    return lambda _, tensors: tensors.update({key: function(tensors.get(key))})


BAD = [
    ("gptq", setting(quant_method="bitsandbytes"), "quant_method is 'bitsandbytes', but must be 'gptq' or"),
    ("gptq", setting(quant_method=None), "quant_method is None"),
    ("gptq", setting(bits=8), "bits is 8, but must be 4"),
    ("gptq", setting(group_size=16), "group_size is 16, but must be a multiple of 32"),
    ("gptq", setting(group_size=64), r"q_proj\.scales has shape \[2, 128\], but the configuration's is \[1, 128\]"),
    ("gptq", setting(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
    ("gptq", setting(checkpoint_format="gptq_v2"), r"q_proj: .*qzeros .* is 7, but the configuration says symmetric"),
    ("gptq", filled(UP + "qzeros", 0), r"up_proj: .*qzeros .* is 1, but the configuration says symmetric"),
    ("gptq", setting(sym="yes"), "sym is 'yes'"),
    ("gptq", setting(dynamic={"+:.*up_proj": {"bits": 3}}), "bits is 3"),
    ("gptq", setting(dynamic={"-:.*up_proj": {}}), r"up_proj\.qweight is .* but the configuration leaves it in 16"),
    ("gptq", setting(dynamic={"-:(": {}}), r"quantization_config .*missing \)"),
    ("gptq", setting(quant_method="awq"), r"q_proj\.qweight has shape \[8, 128\]"),
    ("gptq", lambda settings, _: settings.clear(), r"lacks 7 .*\.weight, and no quantization_config .*down_proj"),
    ("gptq", replaced(UP + "bias", lambda _: torch.ones(192)), r"holds .*up_proj\.bias"),
    ("gptq", without(UP + "qzeros"), r"up_proj\.qzeros is missing"),
    ("gptq", replaced(UP + "qweight", torch.Tensor.long), r"up_proj\.qweight is torch\.int64"),
    ("gptq", filled(UP + "scales", torch.inf), r"up_proj\.scales\[0, 0\] is inf"),
    ("gptq-act-order", setting(desc_act=False), r"g_idx\[\d+\] is \d, but the configuration has no activation order"),
    ("gptq-act-order", setting(sym=True), "but the configuration says symmetric"),
    ("gptq-act-order", setting(lm_head=False), r"lm_head\.qweight is .* leaves it in 16 bits"),
    ("gptq-act-order", without(UP + "g_idx"), r"up_proj\.g_idx is missing"),
    ("gptq-act-order", filled(UP + "g_idx", 2), r"up_proj: g_idx\[0\] is 2, but must be from 0 to 1"),
    ("awq", setting(version="GEMV"), "version is 'gemv'"),
    ("awq", setting(backend="llm-awq"), "backend is 'llm-awq'"),
    ("awq", setting(zero_point=False), "but the configuration says symmetric"),
    ("awq", setting(modules_to_not_convert=["experts"]), r"experts\.0\.gate_proj\.qweight is .* in 16 bits"),
    ("awq", setting(modules_to_not_convert="lm_head"), "must be a list of names"),
    ("awq", without(EXPERT + "qweight"), r"experts\.1\.up_proj\.qweight is missing"),
    ("ct-w4a16", weights_with(num_bits=2), "num_bits is 2"),
    ("ct-w4a16", weights_with(num_bits=8), "strategy is 'group'"),
    ("ct-w4a16", weights_with(type="float"), "format is 'pack-quantized'"),
    ("ct-w4a16", weights_with(symmetric=False), "weight_zero_point is missing"),
    ("ct-w4a16", weights_with(actorder="group"), "weight_g_idx is missing"),
    ("ct-w4a16", setting(sparsity_config={"format": "sparse-24-bitmask"}), "format is 'sparse-24-bitmask'"),
    ("ct-w4a16", setting(transform_config={"config_groups": {"R4": {}}}), "transform_config"),
    ("ct-w4a16", setting(ignore=["re:.*q_proj"]), r"q_proj\.weight_packed is .* in 16 bits"),
    ("ct-w4a16", filled(EXPERT + "weight_shape", 60), r"up_proj: weight_shape is \[60, 60\]"),
    ("ct-w4a16-asym", weights_with(symmetric=True), "but the configuration says symmetric"),
    ("ct-mxfp4", weights_with(group_size=16), "group_size is 16"),
    ("ct-mxfp4", filled(EXPERT + "weight_scale", 255), r"up_proj: weight_scale\[0, 0\] is 255"),
    ("ct-w8a8", weights_with(symmetric=False), "symmetric is False"),
    ("ct-w8a8", replaced(Q + "weight_zero_point", lambda _: torch.ones(128, 1).char()), "must be symmetric"),
    ("ct-fp8-dynamic", weights_with(strategy="tensor"), r"weight_scale has shape \[128, 1\]"),
    ("ct-fp8-dynamic", replaced(Q + "input_scale", lambda _: torch.ones(1)), r"holds .*q_proj\.input_scale"),
    ("ct-fp8-block", weights_with(block_structure=[64, 64]), r"block_structure is \[64, 64\]"),
    ("ct-fp8-static", without(UP + "input_scale"), r"up_proj\.input_scale or .* is missing"),
    ("ct-fp8-static", filled(UP + "input_scale", torch.nan), r"up_proj\.input_scale\[0\] is nan"),
    ("modelopt", setting(quant_algo="NVFP4"), "quant_algo is 'nvfp4'"),
    ("modelopt", setting(ignore=["model.layers.0.self_attn*"]), r"q_proj\.weight is torch\.float8_e4m3fn, but"),
    ("modelopt", filled(LAYER + "self_attn.k_proj.k_scale", torch.nan), r"k_scale is nan"),
    ("fp8-block", setting(fmt="e5m2"), "fmt is 'e5m2'"),
]


@pytest.mark.parametrize("name, spoil, message", BAD, ids=[f"{name}: {message}" for name, _, message in BAD])
def test_bad_checkpoints_are_refused_by_name_before_any_allocation(name, spoil, message, tmp_path):
    """On a GPU that no machine has."""
    with editing(name, tmp_path) as parts:
        spoil(*parts)
    with pytest.raises(ValueError, match=message):
        load(Checkpoint(str(tmp_path), torch.device("cuda", 99)), Shard(), None)


def test_a_tensor_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BUFFER_BYTES", 1000)
    assert_same(FOLDER / "ct-mixed", "ct-mixed")
    stored = files.headers(str(FOLDER / "gptq"), None)
    for key, tensor in load_file(FOLDER / "gptq/model.safetensors").items():
        assert stored[key].read("cpu").equal(tensor)

"""DeepSeek's checkpoints as they are published. test_engine_families.py compares the logits of its tiny models."""

import math

import pytest
import torch
import transformers
from engine_families import config_of, model_of
from engine_helpers import loaded, page_bytes
from engine_logits import generate_with_logits
from safetensors.torch import load_file, save_file
from test_engine_quantized import assert_near, by_name, save_fp8

import warploom as wl
from warploom.engine.layout import PAGE_TOKENS
from warploom.formats.packed import format_of
from warploom.models.families import describe

YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
COMMON = {"max_position_embeddings": 163840, "rope_theta": 10000, "moe_layer_freq": 1, "ep_size": 1, "seq_aux": True}
V2 = COMMON | {"rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}, "scoring_func": "softmax"}
V2 |= {"first_k_dense_replace": 1, "num_experts_per_tok": 6, "aux_loss_alpha": 0.001}
V2_LITE = V2 | {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None}
V2_LITE |= {"num_hidden_layers": 27, "intermediate_size": 10944, "moe_intermediate_size": 1408, "n_group": 1}
V2 |= {"hidden_size": 5120, "num_attention_heads": 128, "num_key_value_heads": 128, "num_hidden_layers": 60}
V2 |= {"intermediate_size": 12288, "moe_intermediate_size": 1536, "n_routed_experts": 160, "n_group": 8}
V2 |= {"topk_group": 3, "topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0}
V3 = COMMON | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "num_nextn_predict_layers": 1}
V3 |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


@pytest.mark.parametrize(
    ("kind", "fields", "billions", "mscale", "overflows"),
    [("deepseek_v2", V2_LITE, 15.7, 0.707, False), ("deepseek_v2", V2, 235.7, 0.707, True),
     ("deepseek_v3", V3, 671.0, 1.0, True)],
    ids=["V2-Lite", "V2", "V3"],
)  # fmt: skip
def test_a_published_configuration(kind, fields, billions, mscale, overflows):
    spec = describe(transformers.AutoConfig.for_model(kind, **fields))
    assert round(sum(math.prod(param.shape) for param in spec.params()) / 1e9, 1) == billions
    assert (spec.context, spec.overflows_fp16) == (163840, overflows)
    layer = spec.layers[-1]
    assert layer.rope.scale == 1 and layer.rope.interleaved and len(layer.rope.frequencies) == 32
    assert layer.mixer.scale == pytest.approx((1 + 0.1 * mscale * math.log(40)) ** 2 / math.sqrt(192))


def test_only_the_latent_and_the_rotated_key_are_cached():
    model = model_of("deepseek_v3")
    assert page_bytes(model) == len(model.model.layers) * PAGE_TOKENS * (512 + 64) * model.dtype.itemsize


def test_an_fp8_checkpoint_with_its_prediction_layer(device, tmp_path, monkeypatch):
    """Without rope_interleave too, which no published model lacks."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    exact, fallbacks = save_fp8(model_of("deepseek_v3", rope_interleave=False), tmp_path), wl.stats().fallbacks
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file(tensors | {"model.layers.2.eh_proj.weight": torch.zeros(128, 256)}, path)
    like = model_of("deepseek_v3").to(device, torch.bfloat16)
    tokens, logits, _ = generate_with_logits(like, monkeypatch, by_name(tmp_path), max_step_tokens=64)
    assert_near(logits, tokens, exact, torch.bfloat16, "fp8")
    assert wl.stats().fallbacks == fallbacks
    shard = loaded(tmp_path, 1, 2)
    weights = shard.spec.layers[0].mixer.own(shard.spec.layers[0].own(shard.weights))
    packed = {name for name, weight in weights.items() if format_of(weight)}
    assert packed == {f"{name}.weight" for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj")}
    assert torch.equal(weights["kv_b_proj.weight"], exact.model.layers[0].self_attn.kv_b_proj.weight[512:])


@pytest.mark.parametrize(("field", "value"), [("mlp_bias", True), ("moe_layer_freq", 2), ("norm_topk_prob", True)])
def test_what_changes_the_arithmetic_is_refused(field, value):
    with pytest.raises(ValueError, match=f"does not implement {field}"):
        describe(config_of("deepseek_v2", **{field: value}))

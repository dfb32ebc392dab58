"""Qwen3-Next and Qwen3.5 as they are published. test_engine_families.py compares the logits of their tiny models."""

import math

import pytest
import torch
import transformers
from engine_families import HYBRID, config_of, model_of
from engine_helpers import loaded, tiny
from engine_logits import generate_with_logits
from safetensors.torch import load_file, save_file
from test_engine_quantized import assert_near, by_name, save_fp8

from warploom.models import siblings
from warploom.models.checkpoint import Checkpoint
from warploom.models.families import describe
from warploom.models.loader import load
from warploom.models.shard import Shard
from warploom.models.spec import projection

ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
TEXT = {"attn_output_gate": True, "full_attention_interval": 4, "mlp_only_layers": [], "mamba_ssm_dtype": "float32"}
TEXT |= {"mtp_num_hidden_layers": 1, "max_position_embeddings": 262144, "output_gate_type": "swish"}
TEXT |= {"rope_parameters": ROPE | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}}
NEXT = {"max_position_embeddings": 262144, "rope_theta": 1e7, "rope_scaling": None, "use_sliding_window": False}


@pytest.mark.parametrize(
    ("kind", "fields", "billions"),
    [("qwen3_5", {"text_config": TEXT}, 9.0), ("qwen3_5_moe", {"text_config": TEXT}, 34.7), ("qwen3_next", NEXT, 79.7)],
)
def test_a_published_configuration(kind, fields, billions):
    spec = describe(transformers.AutoConfig.for_model(kind, **fields))
    assert round(sum(math.prod(param.shape) for param in spec.params()) / 1e9, 1) == billions
    assert spec.context == 262144 and [layer.rope and len(layer.rope.frequencies) for layer in spec.layers[2:5]] == [
        None,
        32,
        None,
    ]
    assert spec.state_specs(Shard(1, 8))[0].tensors == (((3, 1024), None), ((4, 128, 128), torch.float32))


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_act": "gelu"},
        {"output_gate_type": "sigmoid"},
        {"attn_output_gate": False},
        {"linear_num_key_heads": 3},
        {"layer_types": ["linear_attention", "sliding_attention"]},
    ],
    ids=str,
)
def test_a_field_that_would_change_the_answer_is_refused(changes):
    with pytest.raises(ValueError, match=f"does not implement {next(iter(changes))}"):
        describe(config_of("qwen3_5", **changes))


def test_every_rank_needs_a_key_head():
    with pytest.raises(ValueError, match="linear_num_key_heads is 1"):
        loaded(model_of("qwen3_5", linear_num_key_heads=1), 0, 2)


def test_what_is_stored_in_fp32_stays_so_and_the_prediction_layer_is_passed_over(tmp_path):
    model_of("qwen3_5").bfloat16().save_pretrained(tmp_path)
    exact = {"A_log": torch.rand(8), "norm.weight": torch.rand(32)}
    stored = {f"model.language_model.layers.0.linear_attn.{name}": values for name, values in exact.items()}
    tensors = load_file(path := tmp_path / "model.safetensors")
    assert stored.keys() < tensors.keys()
    save_file(tensors | stored | {"mtp.layers.0.input_layernorm.weight": torch.ones(1)}, path)
    weights = load(Checkpoint(str(tmp_path), torch.device("cpu"), dtype=torch.bfloat16), Shard(), None).weights
    assert all(torch.equal(weights[f"model.layers.0.linear_attn.{name}"], values) for name, values in exact.items())


@pytest.mark.parametrize("kept", [("in_proj_a.weight", "in_proj_b.weight"), ()])
def test_an_fp8_checkpoint(kept, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    exact = save_fp8(tiny("qwen3_5_text", **HYBRID | {"linear_key_head_dim": 32}), tmp_path, kept)
    tokens, logits, _ = generate_with_logits(exact, monkeypatch, by_name(tmp_path))
    assert_near(logits, tokens, exact, torch.float32, "fp8")


def test_quantised_inputs_take_one_launch_and_the_gates_another(monkeypatch):
    spec, weights, _ = loaded(model_of("qwen3_5"), scheme="w8a16")
    mixer, calls = spec.layers[0].mixer, []
    monkeypatch.setattr(siblings, "linear", lambda x, out, **_: calls.append(out.shape[1]))
    projection(mixer.own(spec.layers[0].own(weights)), *mixer.inputs)(torch.ones(1, 128))
    assert calls == [640, 16]

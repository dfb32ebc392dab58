"""Qwen3-Next and Qwen3.5, most of whose layers have Gated DeltaNet in place of attention."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from warploom.models.delta import GatedAttention, GatedDeltaNet, GroupedDeltaNet, KeyHeads
from warploom.models.families.common import FIELDS, FULL, attention, decoder, mlp, one_of, rope
from warploom.models.families.mixtures import QWEN_FIELDS, qwen_ffn
from warploom.models.families.registry import family, multimodal
from warploom.models.shard import Fused, QueryHeads
from warploom.models.spec import Ffn, Linear, Mixer, ModelSpec, RmsNorm, unsupported

_LINEAR = "linear_attention"
_FIELDS = FIELDS | {"attention_bias", "partial_rotary_factor", "linear_conv_kernel_dim"}
_FIELDS |= {"linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"}


def _delta_net(config: Any, *, grouped: bool) -> Mixer:
    hidden, heads, value_heads = config.hidden_size, config.linear_num_key_heads, config.linear_num_value_heads
    if value_heads % heads:
        raise unsupported(f"linear_num_key_heads {heads}, which does not divide linear_num_value_heads {value_heads}")
    key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
    keys, values, gates = (KeyHeads(size, heads) for size in (heads * key_dim, value_heads * value_dim, value_heads))
    channels = Fused.of(keys, keys, values)
    rows = {"qkv": channels, "z": values, "b": gates, "a": gates}
    if grouped:
        rows = {"qkvz": KeyHeads(channels.size + values.size, heads), "ba": KeyHeads(2 * value_heads, heads)}
    # The rows for b and a are few, and an error in a decay compounds.
    inputs = tuple(
        Linear(f"in_proj_{name}", axis, hidden, dense=name in ("b", "a", "ba")) for name, axis in rows.items()
    )
    norm, output = RmsNorm("norm", value_dim, config.rms_norm_eps), Linear("out_proj", hidden, values)
    kind = GroupedDeltaNet if grouped else GatedDeltaNet
    return kind("linear_attn", inputs, norm, output, channels, gates, key_dim, value_dim, config.linear_conv_kernel_dim)


def _gated_attention(config: Any) -> Mixer:
    bias, heads = config.attention_bias, config.num_attention_heads
    plain = attention(config, None, qkv_bias=bias, output_bias=bias, qk_norm=True, offset=1.0)
    q, k, v = plain.qkv
    q = replace(q, outputs=QueryHeads(2 * heads * plain.head_dim, heads, plain.kv))
    return replace(GatedAttention(**vars(plain)), qkv=(q, k, v))


def _hybrid(config: Any, ffn: Callable[[int], Ffn], *, grouped: bool) -> ModelSpec:
    """Text has the same position on all three axes of Qwen3.5's RoPE, whose sections therefore do not matter."""
    for field in "hidden_act", "output_gate_type":  # Transformers ignores the second, and other engines obey it
        one_of(field, getattr(config, field, None) or "silu", ("silu", "swish"))
    if not getattr(config, "attn_output_gate", True):
        raise unsupported("attn_output_gate=False")
    mixers = {FULL: _gated_attention(config), _LINEAR: _delta_net(config, grouped=grouped)}
    kinds = [one_of("layer_types", config.layer_types[index], mixers) for index in range(config.num_hidden_layers)]
    ropes = [rope(config, partial=True) if kind == FULL else None for kind in kinds]
    return decoder(config, [(mixers[kind], ffn(index)) for index, kind in enumerate(kinds)], ropes=ropes, offset=1.0)


@family("qwen3_next", "Qwen3NextForCausalLM", _FIELDS | QWEN_FIELDS)
def qwen3_next(config: Any) -> ModelSpec:
    return _hybrid(config, lambda index: qwen_ffn(config, index, shared=True), grouped=True)


@family("qwen3_5_text", "Qwen3_5ForCausalLM", _FIELDS)
def qwen3_5(config: Any) -> ModelSpec:
    return _hybrid(config, lambda _: mlp(config), grouped=False)


@family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", _FIELDS | QWEN_FIELDS)
def qwen3_5_moe(config: Any) -> ModelSpec:
    return _hybrid(config, lambda index: qwen_ffn(config, index, shared=True), grouped=False)


multimodal("qwen3_5", "Qwen3_5ForConditionalGeneration")
multimodal("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration")

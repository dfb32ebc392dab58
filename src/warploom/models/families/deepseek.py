import math
from typing import Any

from warploom.models.families.common import FIELDS, decoder, rope, windows
from warploom.models.families.mixtures import DEEPSEEK_FIELDS, deepseek_ffn, predictor_renames
from warploom.models.families.registry import family
from warploom.models.latent import LatentAttention
from warploom.models.shard import KvHeads, QueryHeads
from warploom.models.spec import Linear, ModelSpec, RmsNorm, unsupported

_FIELDS = FIELDS | DEEPSEEK_FIELDS | {"attention_bias", "q_lora_rank", "kv_lora_rank", "v_head_dim"}
_FIELDS |= {"qk_head_dim", "qk_nope_head_dim", "qk_rope_head_dim"}
_LATENT_EPS = 1e-6  # whatever rms_norm_eps is


def _scale(config: Any) -> float:
    """Part of YaRN's temperature goes here, where it reaches the columns that do not rotate too."""
    given, scale = config.rope_parameters, (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if given["rope_type"] == "default" or not given.get("mscale_all_dim"):
        return scale
    return scale * (1 + 0.1 * given["mscale_all_dim"] * math.log(max(given["factor"], 1))) ** 2


def _attention(config: Any) -> LatentAttention:
    width, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
    rank, q_rank = config.kv_lora_rank, config.q_lora_rank
    plain, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    if config.head_dim != rotary:
        raise unsupported(f"head_dim {config.head_dim}, which is not qk_rope_head_dim {rotary}")
    latent = KvHeads(rank + rotary, 1)
    queries, expanded, values = (
        QueryHeads(heads * dim, heads, latent) for dim in (plain + rotary, plain + value, value)
    )
    return LatentAttention(
        "self_attn",
        Linear("q_a_proj", KvHeads(q_rank, 1), width, bias=bias) if q_rank else Linear("q_proj", queries, width),
        RmsNorm("q_a_layernorm", q_rank, _LATENT_EPS) if q_rank else None,
        Linear("q_b_proj", queries, q_rank) if q_rank else None,
        Linear("kv_a_proj_with_mqa", latent, width, bias=bias),
        RmsNorm("kv_a_layernorm", rank, _LATENT_EPS),
        Linear("kv_b_proj", expanded, rank, dense=True),
        Linear("o_proj", width, values, bias=bias),
        *(rank, plain, rotary, value),
        _scale(config),
    )


def _deepseek(config: Any, *, sigmoid: bool, interleaved: bool) -> ModelSpec:
    """Of the published models only V2-Lite, which does not scale up its experts, fits fp16."""
    if (period := getattr(config, "moe_layer_freq", 1)) != 1:  # which only the checkpoints' own code obeys
        raise unsupported(f"moe_layer_freq={period}")
    layers = [(_attention(config), deepseek_ffn(config, n, sigmoid=sigmoid)) for n, _ in enumerate(windows(config))]
    ropes, overflows = [rope(config, interleaved=interleaved)] * len(layers), config.routed_scaling_factor > 1
    return decoder(config, layers, predictor_renames(config) if sigmoid else (), ropes=ropes, overflows_fp16=overflows)


@family("deepseek_v2", "DeepseekV2ForCausalLM", _FIELDS)
def deepseek_v2(config: Any) -> ModelSpec:
    return _deepseek(config, sigmoid=False, interleaved=True)


@family("deepseek_v3", "DeepseekV3ForCausalLM", _FIELDS | {"rope_interleave"})
def deepseek_v3(config: Any) -> ModelSpec:
    return _deepseek(config, sigmoid=True, interleaved=bool(config.rope_interleave))

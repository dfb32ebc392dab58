from typing import Any

from warploom.models.families.common import FIELDS, Norms, attention, decoder, mlp, rope, windows
from warploom.models.families.mixtures import DEEPSEEK_FIELDS, deepseek_ffn, predictor_renames
from warploom.models.families.registry import family
from warploom.models.spec import ModelSpec

_FIELDS = FIELDS | {"attention_bias", "partial_rotary_factor"}
_NORMS: Norms = "input_layernorm", "post_self_attn_layernorm", "post_attention_layernorm", "post_mlp_layernorm"


def _glm(config: Any, **options: Any) -> ModelSpec:
    mixers = [attention(config, window, qkv_bias=config.attention_bias) for window in windows(config)]
    ropes = [rope(config, partial=True, interleaved=True)] * len(mixers)
    return decoder(config, [(mixer, mlp(config, fused=True)) for mixer in mixers], ropes=ropes, **options)


@family("glm", "GlmForCausalLM", _FIELDS)
def glm(config: Any) -> ModelSpec:
    """The first GLM-4, which has no post-norms."""
    return _glm(config)


@family("glm4", "Glm4ForCausalLM", _FIELDS)
def glm4(config: Any) -> ModelSpec:
    return _glm(config, norms=_NORMS, overflows_fp16=True)


@family("glm4_moe", "Glm4MoeForCausalLM", _FIELDS | DEEPSEEK_FIELDS | {"use_qk_norm"})
def glm4_moe(config: Any) -> ModelSpec:
    """GLM-4.5, whose RoPE is no longer interleaved."""
    bias, each = config.attention_bias, windows(config)
    mixers = [attention(config, window, qkv_bias=bias, qk_norm=config.use_qk_norm) for window in each]
    layers = [(mixer, deepseek_ffn(config, index, sigmoid=True)) for index, mixer in enumerate(mixers)]
    return decoder(config, layers, predictor_renames(config), ropes=[rope(config, partial=True)] * len(layers))

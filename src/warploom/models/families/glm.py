from typing import Any

from warploom.models.families.common import FIELDS, Norms, attention, decoder, mlp, rope, windows
from warploom.models.families.registry import family
from warploom.models.spec import ModelSpec

_NORMS: Norms = "input_layernorm", "post_self_attn_layernorm", "post_attention_layernorm", "post_mlp_layernorm"


def _glm(config: Any, **options: Any) -> ModelSpec:
    mixers = [attention(config, window, qkv_bias=config.attention_bias) for window in windows(config)]
    ropes = [rope(config, partial=True, interleaved=True)] * len(mixers)
    return decoder(config, [(mixer, mlp(config, fused=True)) for mixer in mixers], ropes=ropes, **options)


@family("glm", "GlmForCausalLM", FIELDS | {"attention_bias", "partial_rotary_factor"})
def glm(config: Any) -> ModelSpec:
    """The first GLM-4, which has no post-norms."""
    return _glm(config)


@family("glm4", "Glm4ForCausalLM", FIELDS | {"attention_bias", "partial_rotary_factor"})
def glm4(config: Any) -> ModelSpec:
    return _glm(config, norms=_NORMS, overflows_fp16=True)

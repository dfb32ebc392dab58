from typing import Any

from warploom.models.families.common import FIELDS, FULL, SLIDING, Norms, attention, decoder, mlp, rope, windows
from warploom.models.families.registry import family, multimodal
from warploom.models.spec import ModelSpec

SANDWICH: Norms = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)
_FIELDS = FIELDS | {"hidden_activation", "attention_bias", "query_pre_attn_scalar"}


def _gemma(config: Any, *, qk_norm: bool, **options: Any) -> ModelSpec:
    bias, scale, cap = config.attention_bias, config.query_pre_attn_scalar**-0.5, config.attn_logit_softcapping
    mixers = [
        attention(config, window, qkv_bias=bias, output_bias=bias, qk_norm=qk_norm, offset=1, scale=scale, softcap=cap)
        for window in windows(config, FULL, SLIDING)
    ]
    options |= {"embedding_scale": config.hidden_size**0.5, "softcap": config.final_logit_softcapping}
    layers = [(mixer, mlp(config)) for mixer in mixers]
    return decoder(config, layers, norms=SANDWICH, offset=1, overflows_fp16=True, **options)


@family("gemma2", "Gemma2ForCausalLM", _FIELDS | {"attn_logit_softcapping", "final_logit_softcapping"})
def gemma2(config: Any) -> ModelSpec:
    return _gemma(config, qk_norm=False)


# No soft caps: Transformers applies Gemma 3's in some of its classes and not in others, and no checkpoint has them.
@family("gemma3_text", "Gemma3ForCausalLM", _FIELDS | {"_sliding_window_pattern"})
def gemma3(config: Any) -> ModelSpec:
    return _gemma(config, qk_norm=True, ropes=[rope(config, kind) for kind in config.layer_types])


multimodal("gemma3", "Gemma3ForConditionalGeneration")

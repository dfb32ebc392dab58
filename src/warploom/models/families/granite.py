from dataclasses import replace
from typing import Any

from warploom.models.families.common import FIELDS, attention, decoder, mlp, windows
from warploom.models.families.registry import family
from warploom.models.spec import ModelSpec

_MULTIPLIERS = {"embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"}


@family("granite", "GraniteForCausalLM", FIELDS | _MULTIPLIERS | {"attention_bias", "mlp_bias"})
def granite(config: Any) -> ModelSpec:
    bias, factor, ffn = config.attention_bias, config.residual_multiplier, mlp(config, bias=config.mlp_bias)
    mixer = attention(config, None, qkv_bias=bias, output_bias=bias, scale=config.attention_multiplier)
    mixer = replace(mixer, output=replace(mixer.output, factor=factor))
    ffn = replace(ffn, down=replace(ffn.down, factor=factor))
    spec = decoder(config, [(mixer, ffn) for _ in windows(config)], embedding_scale=config.embedding_multiplier)
    return replace(spec, head=replace(spec.head, factor=1 / config.logits_scaling))

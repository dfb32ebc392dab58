from typing import Any

from warploom.models.families.common import FIELDS, FULL, SLIDING, attention, decoder, mlp, rope, windows
from warploom.models.families.registry import family
from warploom.models.spec import ModelSpec

_FIELDS = FIELDS | {"attention_bias", "mlp_bias", "use_sliding_window", "no_rope_layers", "no_rope_layer_interval"}


@family("smollm3", "SmolLM3ForCausalLM", _FIELDS)
def smollm3(config: Any) -> ModelSpec:
    bias, ffn = config.attention_bias, mlp(config, bias=config.mlp_bias)
    each = windows(config, FULL, SLIDING) if config.use_sliding_window else windows(config, FULL)
    layers = [(attention(config, window, qkv_bias=bias, output_bias=bias), ffn) for window in each]
    # Despite its name, that field is 1 for a layer that has RoPE.
    return decoder(config, layers, ropes=[rope(config) if turns else None for turns in config.no_rope_layers])

from typing import Any

from warploom.models.families.common import FIELDS, attention, decoder, mlp, windows
from warploom.models.families.registry import family
from warploom.models.spec import ModelSpec


@family("llama", "LlamaForCausalLM", FIELDS | {"attention_bias", "mlp_bias"})
def llama(config: Any) -> ModelSpec:
    bias, ffn = config.attention_bias, mlp(config, bias=config.mlp_bias)
    mixers = [attention(config, window, qkv_bias=bias, output_bias=bias) for window in windows(config)]
    return decoder(config, [(mixer, ffn) for mixer in mixers])

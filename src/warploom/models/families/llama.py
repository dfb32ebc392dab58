from typing import Any

from warploom.models.families.common import FIELDS, FULL, attention, context, decoder, mlp, windows
from warploom.models.families.registry import family
from warploom.models.spec import ModelSpec, unsupported


@family("llama", "LlamaForCausalLM", FIELDS | {"attention_bias", "mlp_bias"})
def llama(config: Any) -> ModelSpec:
    if (window := getattr(config, "sliding_window", None)) is not None and window < context(config):
        raise unsupported(f"sliding_window {window} in a Llama; that is a Mistral")
    bias, ffn = config.attention_bias, mlp(config, bias=config.mlp_bias)
    mixers = [attention(config, window, qkv_bias=bias, output_bias=bias) for window in windows(config, FULL)]
    return decoder(config, [(mixer, ffn) for mixer in mixers])

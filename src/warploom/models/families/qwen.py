from typing import Any

from warploom.models.families.common import FIELDS, FULL, SLIDING, attention, decoder, mlp, windows
from warploom.models.families.mixtures import QWEN_FIELDS, qwen_ffn
from warploom.models.families.registry import family
from warploom.models.spec import Mixer, ModelSpec

_FIELDS = FIELDS | {"use_sliding_window", "max_window_layers"}  # which Transformers folds into the others


@family("qwen2", "Qwen2ForCausalLM", _FIELDS)
def qwen2(config: Any) -> ModelSpec:
    mixers = [attention(config, window, qkv_bias=True) for window in windows(config, FULL, SLIDING)]
    return decoder(config, [(mixer, mlp(config)) for mixer in mixers])


@family("qwen2_moe", "Qwen2MoeForCausalLM", _FIELDS | QWEN_FIELDS | {"qkv_bias"})
def qwen2_moe(config: Any) -> ModelSpec:
    mixers = [attention(config, window, qkv_bias=config.qkv_bias) for window in windows(config, FULL, SLIDING)]
    return decoder(config, [(mixer, qwen_ffn(config, index, shared=True)) for index, mixer in enumerate(mixers)])


def _qwen3_mixers(config: Any, *layer_types: str) -> list[Mixer]:
    bias, each = config.attention_bias, windows(config, *layer_types)
    return [attention(config, window, qkv_bias=bias, output_bias=bias, qk_norm=True) for window in each]


@family("qwen3", "Qwen3ForCausalLM", _FIELDS | {"attention_bias"})
def qwen3(config: Any) -> ModelSpec:
    return decoder(config, [(mixer, mlp(config)) for mixer in _qwen3_mixers(config, FULL, SLIDING)])


@family("qwen3_moe", "Qwen3MoeForCausalLM", _FIELDS | QWEN_FIELDS | {"attention_bias"})
def qwen3_moe(config: Any) -> ModelSpec:
    mixers = _qwen3_mixers(config, SLIDING)
    return decoder(config, [(mixer, qwen_ffn(config, index, shared=False)) for index, mixer in enumerate(mixers)])

from typing import Any

from warploom.models.families.common import FIELDS, FULL, MOE_FIELDS, SLIDING, attention, decoder, mlp, moe, windows
from warploom.models.families.registry import family
from warploom.models.spec import Ffn, Mixer, ModelSpec

_FIELDS = FIELDS | {"use_sliding_window", "max_window_layers"}  # which Transformers folds into the others
_SPARSE_FIELDS = MOE_FIELDS | {"moe_intermediate_size", "norm_topk_prob", "mlp_only_layers", "decoder_sparse_step"}


@family("qwen2", "Qwen2ForCausalLM", _FIELDS)
def qwen2(config: Any) -> ModelSpec:
    mixers = [attention(config, window, qkv_bias=True) for window in windows(config, FULL, SLIDING)]
    return decoder(config, [(mixer, mlp(config)) for mixer in mixers])


def _qwen3_mixers(config: Any, *layer_types: str) -> list[Mixer]:
    bias, each = config.attention_bias, windows(config, *layer_types)
    return [attention(config, window, qkv_bias=bias, output_bias=bias, qk_norm=True) for window in each]


@family("qwen3", "Qwen3ForCausalLM", _FIELDS | {"attention_bias"})
def qwen3(config: Any) -> ModelSpec:
    return decoder(config, [(mixer, mlp(config)) for mixer in _qwen3_mixers(config, FULL, SLIDING)])


@family("qwen3_moe", "Qwen3MoeForCausalLM", _FIELDS | _SPARSE_FIELDS | {"attention_bias"})
def qwen3_moe(config: Any) -> ModelSpec:
    def ffn(index: int) -> Ffn:
        if index in config.mlp_only_layers or config.num_experts <= 0 or (index + 1) % config.decoder_sparse_step:
            return mlp(config)
        return moe(config, "num_experts", config.moe_intermediate_size, renormalize=config.norm_topk_prob)

    return decoder(config, [(mixer, ffn(index)) for index, mixer in enumerate(_qwen3_mixers(config, SLIDING))])

from typing import Any

from warploom.models.families.common import FIELDS, FULL, SLIDING, attention, decoder, windows
from warploom.models.families.mixtures import MOE_FIELDS
from warploom.models.families.registry import family
from warploom.models.moe import Moe, Router
from warploom.models.shard import Experts
from warploom.models.spec import ModelSpec
from warploom.ops.moe.gate import Gate

_FIELDS = FIELDS - {"hidden_act"} | MOE_FIELDS | {"attention_bias", "swiglu_alpha", "swiglu_limit"}
_OLD_GATE = 1.702, 7.0  # which Transformers had as constants, before it read them from the configuration


@family("gpt_oss", "GptOssForCausalLM", _FIELDS)
def gpt_oss(config: Any) -> ModelSpec:
    bias, each = config.attention_bias, windows(config, FULL, SLIDING)
    mixers = [attention(config, window, qkv_bias=bias, output_bias=bias, sinks=True) for window in each]
    experts = Experts(config.num_local_experts, "num_local_experts")
    router = Router("router", experts.size, config.hidden_size, config.num_experts_per_tok, renormalize=True, bias=True)
    alpha, limit = (config.swiglu_alpha, config.swiglu_limit) if hasattr(type(config), "swiglu_limit") else _OLD_GATE
    gate = Gate("silu", alpha, limit, up_offset=1.0, interleaved=True)
    ffn = Moe("mlp", router, experts, config.intermediate_size, gate, biased=True, transposed=True)
    return decoder(config, [(mixer, ffn) for mixer in mixers], overflows_fp16=True)

from dataclasses import replace
from typing import Any

from warploom.models.families.common import FIELDS, FULL, SLIDING, attention, decoder, mlp, rope, windows
from warploom.models.families.mixtures import MOE_FIELDS, mixtral_ffn
from warploom.models.families.registry import family, multimodal
from warploom.models.spec import ModelSpec
from warploom.runtime.checks import check_number


@family("mistral", "MistralForCausalLM", FIELDS)
def mistral(config: Any) -> ModelSpec:
    return decoder(config, [(attention(config, window), mlp(config)) for window in windows(config, SLIDING)])


@family("ministral", "MinistralForCausalLM", FIELDS)
def ministral(config: Any) -> ModelSpec:
    return decoder(config, [(attention(config, window), mlp(config)) for window in windows(config, FULL, SLIDING)])


@family("ministral3", "Ministral3ForCausalLM", FIELDS)
def ministral3(config: Any) -> ModelSpec:
    layers = [(attention(config, window), mlp(config)) for window in windows(config, SLIDING)]
    check_number("llama_4_scaling_beta", beta := config.rope_parameters.get("llama_4_scaling_beta"))
    query_scale = beta, config.rope_parameters["original_max_position_embeddings"]
    return decoder(config, layers, ropes=[replace(rope(config), query_scale=query_scale)] * len(layers))


multimodal("mistral3", "Mistral3ForConditionalGeneration")


@family("mixtral", "MixtralForCausalLM", FIELDS | MOE_FIELDS)
def mixtral(config: Any) -> ModelSpec:
    ffn = mixtral_ffn(config)
    renames = ("block_sparse_moe", "mlp"), (r"\bw1\b", "gate_proj"), (r"\bw3\b", "up_proj"), (r"\bw2\b", "down_proj")
    return decoder(config, [(attention(config, window), ffn) for window in windows(config, SLIDING)], renames)

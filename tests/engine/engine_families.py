"""A tiny model of every family. They share one shape as far as they can, so that they share kernels."""

import copy

import torch
import transformers
from engine_helpers import LLAMA3, SHAPE
from engine_logits import YARN

from warploom.models import families

LEVELS, STEP = 127, 2.0**-10
WINDOW = {"sliding_window": 24}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
BIASED = {"attention_bias": True}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGES = {"vision_config": TOWER | {"image_size": 28, "patch_size": 14}}

GEMMA3 = ALTERNATING | {"query_pre_attn_scalar": 40, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 24, "long_factor": [*range(1, 25)]}
PHI = {"hidden_size": 256, "original_max_position_embeddings": 64, "partial_rotary_factor": 0.75}
GRANITE = {"embedding_multiplier": 12, "attention_multiplier": 0.05, "residual_multiplier": 0.22, "logits_scaling": 1.6}

# A name, and then a model type and its options beyond the shared shape. A multimodal model's are in `text_config`.
FAMILIES = {
    "llama": ("llama", BIASED | {"mlp_bias": True, "rope_parameters": LLAMA3}),
    "mistral": ("mistral", WINDOW),
    "mistral3": ("mistral3", IMAGES | {"text_config": {"model_type": "mistral"}, "tie_word_embeddings": False}),
    "mixtral": ("mixtral", WINDOW | {"num_local_experts": 4}),
    "qwen2": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"rope_parameters": YARN}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}),
    "gemma2": ("gemma2", WINDOW | BIASED | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3", IMAGES | {"text_config": GEMMA3, "mm_tokens_per_image": 4}),
    "phi3": ("phi3", PHI | {"rope_scaling": LONG_ROPE, "sliding_window": 100}),
    "glm": ("glm", {}),
    "glm4": ("glm4", {}),
    "olmo2": ("olmo2", BIASED),
    "olmo3": ("olmo3", ALTERNATING | {"rope_scaling": YARN | {"attention_factor": 1.2}}),
    "granite": ("granite", BIASED | GRANITE | {"mlp_bias": True}),
    "smollm3": ("smollm3", WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True}),
}


def config_of(name, **changes):
    kind, options = copy.deepcopy(FAMILIES[name])
    shape = SHAPE | {"max_position_embeddings": 4096, "pad_token_id": 0}
    if "text_config" in options:
        return transformers.AutoConfig.for_model(
            kind, **options | {"text_config": shape | options["text_config"] | changes}
        )
    return transformers.AutoConfig.for_model(kind, **shape | options | changes)


@torch.no_grad()
def model_of(name, **changes):
    """In fp32, with random gains and biases, and with values that bf16 and `quantize="w8a16"` hold exactly."""
    torch.manual_seed(0)
    config = config_of(name, **changes)
    kind = getattr(transformers, families.FAMILIES[config.model_type].architecture)
    model = kind._from_config(config, attn_implementation="eager").eval()
    for values in model.state_dict().values():
        if values.ndim > 1:  # a third are at the limit, so every row and column has one
            values.normal_(0, LEVELS).round_().clamp_(-LEVELS, LEVELS).mul_(STEP)
        else:
            values.copy_((values + 0.2 * torch.randn_like(values)).bfloat16())
    return model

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
GEMMA4 = ALTERNATING | {"global_head_dim": 512, "final_logit_softcapping": 3.0, "use_bidirectional_attention": "vision"}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SHARING = {"num_hidden_layers": 4, "layer_types": ALTERNATING["layer_types"] * 2, "num_kv_shared_layers": 2}
INPUTS = {"hidden_size_per_layer_input": 128, "vocab_size_per_layer_input": 512, "use_double_wide_mlp": True}
BESIDE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 256}
MINISTRAL3 = {"model_type": "ministral3", "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 24, "long_factor": [*range(1, 25)]}
PHI = {"hidden_size": 256, "original_max_position_embeddings": 64, "partial_rotary_factor": 0.75}
GRANITE = {"embedding_multiplier": 12, "attention_multiplier": 0.05, "residual_multiplier": 0.22, "logits_scaling": 1.6}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
GROUPED = {
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
}
GROUPED |= {"moe_intermediate_size": 128, "n_shared_experts": 2}
LATENT = GROUPED | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "rms_norm_eps": 1e-4}
DEEPSEEK_V2 = {"q_lora_rank": None, "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
DEEPSEEK_V3 = {"q_lora_rank": 128, "rope_parameters": YARN | {"mscale": 0.5, "mscale_all_dim": 1.0}}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "linear_value_head_dim": 32}
HYBRID |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 256}
VISION = {"vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}}

# A name, and then a model type and its options beyond the shared shape. A multimodal model's are in `text_config`.
FAMILIES = {
    "llama": ("llama", BIASED | {"mlp_bias": True, "rope_parameters": LLAMA3}),
    "mistral": ("mistral", WINDOW),
    "ministral": ("ministral", ALTERNATING),
    "ministral3": ("mistral3", IMAGES | {"text_config": MINISTRAL3, "tie_word_embeddings": False}),
    "mixtral": ("mixtral", WINDOW | {"num_local_experts": 4}),
    "qwen2": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"rope_parameters": YARN}),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
    "qwen2_moe": ("qwen2_moe", SHARED | WINDOW | {"use_sliding_window": True}),
    "gpt_oss": ("gpt_oss", WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.5}),
    "glm4_moe": ("glm4_moe", BIASED | GROUPED | {"use_qk_norm": True}),
    "deepseek_v2": ("deepseek_v2", LATENT | DEEPSEEK_V2 | {"topk_method": "group_limited_greedy"}),
    "deepseek_v3": ("deepseek_v3", LATENT | DEEPSEEK_V3 | BIASED),
    # With no router, latent attention is held to the accuracy rule at every position.
    "deepseek_dense": ("deepseek_v3", LATENT | DEEPSEEK_V3 | BIASED | {"first_k_dense_replace": 2}),
    "qwen3_next": ("qwen3_next", HYBRID | SHARED | BIASED | {"mlp_only_layers": [1]}),
    "qwen3_5": ("qwen3_5", VISION | {"text_config": HYBRID, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe", VISION | {"text_config": HYBRID | SHARED}),
    "gemma2": ("gemma2", WINDOW | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3", IMAGES | {"text_config": GEMMA3, "mm_tokens_per_image": 4}),
    "gemma4_e": ("gemma4", {"text_config": GEMMA4 | SHARING | INPUTS}),
    "gemma4_moe": ("gemma4_text", GEMMA4 | KEYS_AS_VALUES | BESIDE | {"hidden_size_per_layer_input": 0}),
    "gemma4_unified": ("gemma4_unified", {"text_config": GEMMA4 | KEYS_AS_VALUES}),
    "phi3": ("phi3", PHI | {"rope_scaling": LONG_ROPE, "sliding_window": 100}),
    "glm": ("glm", {}),
    "glm4": ("glm4", {}),
    "olmo2": ("olmo2", BIASED),
    "olmo3": ("olmo3", ALTERNATING | {"rope_scaling": YARN | {"attention_factor": 1.2}}),
    "granite": ("granite", BIASED | GRANITE | {"mlp_bias": True}),
    "smollm3": ("smollm3", WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True}),
}


# On a GPU each costs a set of kernels, so only those that ranks divide in a way of their own.
SHARDED_ON_A_GPU = "deepseek_dense", "gemma4_moe", "olmo2", "phi3", "qwen3_5"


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
    for module in model.modules():
        if getattr(module, "scaling", None) == 1:  # Gemma 4's gains do that job
            module.q_norm.weight /= 16
        if hasattr(module, "dt_bias"):  # as made, it forgets within a token, and a lost state would not show
            module.dt_bias.copy_(torch.arange(-8, 0))
    return model

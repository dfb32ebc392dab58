from dataclasses import replace
from typing import Any

from warploom.models.families.common import (
    FIELDS,
    FULL,
    SLIDING,
    activation,
    attention,
    decoder,
    mlp,
    one_of,
    rope,
    windows,
)
from warploom.models.families.gemma import SANDWICH
from warploom.models.families.registry import family, multimodal
from warploom.models.gemma4 import Gemma4Layer, Gemma4Model, LayerInput, LayerInputs, Mixture
from warploom.models.layers import Attention
from warploom.models.moe import Router
from warploom.models.shard import Experts
from warploom.models.spec import Linear, ModelSpec, Param, RmsNorm, unsupported
from warploom.ops.moe.gate import Gate

_FIELDS = FIELDS | {"hidden_activation", "attention_bias", "final_logit_softcapping", "use_bidirectional_attention"}
_FIELDS |= {"per_layer_config", "attention_k_eq_v", "num_kv_shared_layers", "use_double_wide_mlp"}
_MIXTURE_FIELDS = {"enable_moe_block", "num_experts", "top_k_experts", "moe_intermediate_size"}
_INPUT_FIELDS = {"hidden_size_per_layer_input", "vocab_size_per_layer_input"}


def _attention(config: Any, kind: str, window: int | None, shares: bool) -> Attention:
    bias = config.attention_bias
    whole = attention(config, window, qkv_bias=bias, output_bias=bias, qk_norm=True, scale=1.0)
    if shares:
        return replace(whole, qkv=whole.qkv[:1], qk_norm=whole.qk_norm[:1], shares=True)
    qkv = whole.qkv[:2] if config.attention_k_eq_v and kind == FULL else whole.qkv
    return replace(whole, qkv=qkv, v_norm=RmsNorm("v_norm", None, config.rms_norm_eps))


def _mixture(config: Any) -> Mixture:
    hidden, experts, eps = config.hidden_size, Experts(config.num_experts, "num_experts"), config.rms_norm_eps
    router = Router("router.proj", experts.size, hidden, config.top_k_experts, renormalize=True, factor=hidden**-0.5)
    names = "pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"
    norms = tuple(RmsNorm(name, hidden, eps) for name in names)
    return Mixture("", router, experts, config.moe_intermediate_size, Gate(activation(config)), norms=norms)


def _inputs(config: Any) -> tuple[LayerInputs, LayerInput]:
    """The model's part, and each layer's."""
    hidden, width, eps = config.hidden_size, config.hidden_size_per_layer_input, config.rms_norm_eps
    if (rows := config.vocab_size_per_layer_input) < config.vocab_size:
        raise unsupported(f"vocab_size_per_layer_input {rows}, which is less than vocab_size")
    table = Param("embed_tokens_per_layer.weight", (rows, config.num_hidden_layers * width), use=0)
    projection = Linear("per_layer_model_projection", table.shape[1], hidden, factor=hidden**-0.5)
    gate, output = Linear("per_layer_input_gate", width, hidden), Linear("per_layer_projection", hidden, width)
    return (
        LayerInputs("model", table, projection, RmsNorm("per_layer_projection_norm", width, eps)),
        LayerInput("", gate, output, RmsNorm("post_per_layer_input_norm", hidden, eps), activation(config)),
    )


@family("gemma4_unified_text", "Gemma4UnifiedForCausalLM", _FIELDS)
@family("gemma4_text", "Gemma4ForCausalLM", _FIELDS | _MIXTURE_FIELDS | _INPUT_FIELDS)
def gemma4(config: Any) -> ModelSpec:
    one_of("use_bidirectional_attention", config.use_bidirectional_attention or "vision", ["vision"])
    for name in config.per_layer_attributes or ():
        one_of("per_layer_config of", name, ["head_dim", "num_key_value_heads"])
    kinds, owners = config.layer_types, config.num_hidden_layers - config.num_kv_shared_layers
    if set(kinds[: max(owners, 0)]) != set(kinds):
        raise unsupported(f"num_kv_shared_layers {config.num_kv_shared_layers}, which leaves a layer type no keys")
    halves, ropes = [], []
    for index, window in enumerate(windows(config, FULL, SLIDING)):
        own, shares = config.per_layer_config[kinds[index]], index >= owners
        width = config.intermediate_size * (2 if shares and config.use_double_wide_mlp else 1)
        halves.append((_attention(own, kinds[index], window, shares), mlp(config, width=width)))
        ropes.append(rope(own, kinds[index]))
    unused = tuple((rf"^model\.layers\.{n}\.self_attn\.[kv]_", "unused.") for n in range(owners, len(kinds)))
    options = {"embedding_scale": config.hidden_size**0.5, "softcap": config.final_logit_softcapping}
    spec = decoder(config, halves, unused, ropes=ropes, norms=SANDWICH, overflows_fp16=True, **options)
    mixture = _mixture(config) if getattr(config, "enable_moe_block", False) else None
    inputs, each = _inputs(config) if getattr(config, "hidden_size_per_layer_input", 0) else (None, None)
    layers = tuple(Gemma4Layer(**vars(layer), mixture=mixture, input=each) for layer in spec.layers)
    return Gemma4Model(**vars(replace(spec, layers=layers)), inputs=inputs)


multimodal("gemma4", "Gemma4ForConditionalGeneration")
multimodal("gemma4_unified", "Gemma4UnifiedForConditionalGeneration")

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
from warploom.models.gemma4 import Gemma4Layer, LayerInput, LayerInputs, Mixture, ModelWithLayerInputs
from warploom.models.layers import Attention
from warploom.models.moe import Router
from warploom.models.shard import Experts
from warploom.models.spec import Linear, ModelSpec, Param, RmsNorm, unsupported

_FIELDS = FIELDS | {"hidden_activation", "attention_bias", "final_logit_softcapping", "use_bidirectional_attention"}
_FIELDS |= {"per_layer_config", "attention_k_eq_v", "num_kv_shared_layers", "use_double_wide_mlp"}
_MIXTURE_FIELDS = {"enable_moe_block", "num_experts", "top_k_experts", "moe_intermediate_size"}
_INPUT_FIELDS = {"hidden_size_per_layer_input", "vocab_size_per_layer_input"}


def _attention(config: Any, index: int, window: int | None) -> Attention:
    """The last layers read the keys and values of the last one of their type that has its own."""
    bias, kind = config.attention_bias, config.layer_types[index]
    own = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
    whole = attention(config, window, qkv_bias=bias, output_bias=bias, qk_norm=True, scale=1.0)
    if index >= len(own):
        source = {each: place for place, each in enumerate(own)}[kind]
        return replace(whole, qkv=whole.qkv[:1], qk_norm=whole.qk_norm[:1], source=source)
    qkv = whole.qkv[:2] if config.attention_k_eq_v and kind == FULL else whole.qkv
    return replace(whole, qkv=qkv, v_norm=RmsNorm("v_norm", None, config.rms_norm_eps))


def _mixture(config: Any) -> Mixture:
    hidden, experts, eps = config.hidden_size, Experts(config.num_experts, "num_experts"), config.rms_norm_eps
    router = Router("router.proj", experts.size, hidden, config.top_k_experts, renormalize=True, factor=hidden**-0.5)
    names = "pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"
    norms = tuple(RmsNorm(name, hidden, eps) for name in names)
    return Mixture("", router, experts, config.moe_intermediate_size, activation(config), norms=norms)


def _with_inputs(spec: ModelSpec, config: Any) -> ModelSpec:
    hidden, width, eps = config.hidden_size, config.hidden_size_per_layer_input, config.rms_norm_eps
    if (rows := config.vocab_size_per_layer_input) < config.vocab_size:
        raise unsupported(f"vocab_size_per_layer_input {rows}, which is less than vocab_size")
    gate, output = Linear("per_layer_input_gate", width, hidden), Linear("per_layer_projection", hidden, width)
    each = LayerInput("", gate, output, RmsNorm("post_per_layer_input_norm", hidden, eps), activation(config))
    table = Param("embed_tokens_per_layer.weight", (rows, len(spec.layers) * width), use=0)
    projection = Linear("per_layer_model_projection", table.shape[1], hidden, factor=hidden**-0.5)
    inputs = LayerInputs("model", table, projection, RmsNorm("per_layer_projection_norm", width, eps))
    layers = tuple(Gemma4Layer(**vars(layer) | {"input": each}) for layer in spec.layers)
    return ModelWithLayerInputs(**vars(spec) | {"layers": layers}, inputs=inputs)


@family("gemma4_unified_text", "Gemma4UnifiedForCausalLM", _FIELDS)
@family("gemma4_text", "Gemma4ForCausalLM", _FIELDS | _MIXTURE_FIELDS | _INPUT_FIELDS)
def gemma4(config: Any) -> ModelSpec:
    one_of("use_bidirectional_attention", config.use_bidirectional_attention or "vision", ["vision"])
    for name in config.per_layer_attributes or ():
        one_of("per_layer_config of", name, ["head_dim", "num_key_value_heads"])
    layers, ropes, unused = [], [], []
    for index, (own, window) in enumerate(zip(config.per_layer_config, windows(config, FULL, SLIDING), strict=True)):
        mixer = _attention(own, index, window)
        double = mixer.source is not None and config.use_double_wide_mlp
        layers.append((mixer, mlp(config, width=config.intermediate_size * (2 if double else 1))))
        ropes.append(rope(own, config.layer_types[index]))
        if mixer.source is not None:  # checkpoints hold these all the same
            unused.append((rf"^model\.layers\.{index}\.(?=self_attn\.[kv]_)", f"unused.{index}."))
    options = {"embedding_scale": config.hidden_size**0.5, "softcap": config.final_logit_softcapping}
    spec = decoder(config, layers, tuple(unused), ropes=ropes, norms=SANDWICH, overflows_fp16=True, **options)
    mixture = _mixture(config) if getattr(config, "enable_moe_block", False) else None
    spec = replace(spec, layers=tuple(Gemma4Layer(**vars(layer), mixture=mixture) for layer in spec.layers))
    return _with_inputs(spec, config) if getattr(config, "hidden_size_per_layer_input", 0) else spec


multimodal("gemma4", "Gemma4ForConditionalGeneration")
multimodal("gemma4_unified", "Gemma4UnifiedForConditionalGeneration")

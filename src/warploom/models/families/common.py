"""The parts that most families are made of, under Transformers' usual names."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from warploom.models.layers import Attention, Mlp, Moe, Router
from warploom.models.shard import Columns, Experts, KvHeads, QueryHeads, Vocabulary
from warploom.models.spec import Ffn, LayerSpec, Linear, Mixer, ModelSpec, Param, RmsNorm, RopeSpec, unsupported
from warploom.ops.sample.choice import MAX_VOCABULARY

# Those of a configuration that `decoder`, `attention`, `windows` and `mlp` read, and those that `moe` does.
FIELDS = {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "tie_word_embeddings", "hidden_act"}
FIELDS |= {"num_attention_heads", "num_key_value_heads", "head_dim", "sliding_window", "layer_types", "rms_norm_eps"}
FIELDS |= {"max_position_embeddings", "rope_parameters"}
MOE_FIELDS = {"num_experts", "num_local_experts", "num_experts_per_tok"}

FULL, SLIDING = "full_attention", "sliding_attention"
_ROPE_TYPES = "default", "linear", "llama3", "yarn"  # the others change with the sequence's length
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"}
_ACTIVATIONS |= {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
# A checkpoint may have been saved from the model without its head, or from a wrapper around it.
_PREFIXES = (r"^(model\.)*(?=(embed_tokens|layers|norm)\.)", "model."), (r"^model\.(?=lm_head\.)", "")


def _one_of(field: str, value: Any, supported: Collection[str]) -> str:
    if value not in supported:
        raise unsupported(f"{field} {value!r}", supported)
    return value


def _activation(config: Any) -> str:
    return _ACTIVATIONS[_one_of("hidden_act", config.hidden_act, _ACTIVATIONS)]


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def context(config: Any) -> int:
    """YaRN extends the original length whether or not `max_position_embeddings` was raised too."""
    given, positions = config.rope_parameters, config.max_position_embeddings
    if given.get("rope_type") != "yarn" or not given.get("factor"):
        return positions
    return max(positions, int(given["factor"] * given.get("original_max_position_embeddings", positions)))


def _rope(config: Any) -> RopeSpec:
    given, dim = config.rope_parameters, _head_dim(config)
    kind = _one_of("rope_type", given.get("rope_type"), _ROPE_TYPES)
    if given.get("partial_rotary_factor") not in (None, 1):
        raise unsupported(f"partial_rotary_factor {given['partial_rotary_factor']}")
    with torch.device("cpu"):
        plain = 1.0 / given["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim), 1.0
        frequencies, scale = plain if kind == "default" else ROPE_INIT_FUNCTIONS[kind](config)
    return RopeSpec(tuple(frequencies.float().tolist()), scale)


def windows(config: Any, *followed: str) -> list[int | None]:
    """Each layer's. followed: the layer types that the family's masks have, if the configuration has a window.

    Transformers' cache follows any `layer_types`, and so gives answers of its own where the masks do not.
    """
    followed = (FULL,) if getattr(config, "sliding_window", None) is None else followed
    kinds = [_one_of("layer_types", kind, followed) for kind in getattr(config, "layer_types", None) or ()]
    if len(followed) == 1:
        kinds = [*followed] * config.num_hidden_layers
    return [config.sliding_window if kinds[index] == SLIDING else None for index in range(config.num_hidden_layers)]


def attention(
    config: Any, window: int | None, *, qkv_bias: bool = False, output_bias: bool = False, qk_norm: bool = False
) -> Attention:
    width, dim = config.hidden_size, _head_dim(config)
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise unsupported(f"num_key_value_heads {kv_heads}, which does not divide num_attention_heads {heads}")
    kv = KvHeads(kv_heads * dim, kv_heads)
    q = QueryHeads(heads * dim, heads, kv)
    qkv = tuple(Linear(f"{name}_proj", q if name == "q" else kv, width, bias=qkv_bias) for name in "qkv")
    norms = tuple(RmsNorm(name, dim, config.rms_norm_eps) for name in ("q_norm", "k_norm") if qk_norm)
    return Attention("self_attn", qkv, Linear("o_proj", width, q, bias=output_bias), kv, dim, dim**-0.5, window, norms)


def mlp(config: Any, *, bias: bool = False) -> Mlp:
    width, columns = config.hidden_size, Columns(config.intermediate_size)
    gate, up = (Linear(name, columns, width, bias=bias) for name in ("gate_proj", "up_proj"))
    return Mlp("mlp", gate, up, Linear("down_proj", width, columns, bias=bias), _activation(config))


def moe(config: Any, count_field: str, width: int, *, renormalize: bool) -> Moe:
    experts = Experts(getattr(config, count_field), count_field)
    router = Router("gate", experts.size, config.hidden_size, config.num_experts_per_tok, renormalize)
    return Moe("mlp", router, experts, width, _activation(config))


def decoder(config: Any, layers: Sequence[tuple[Mixer, Ffn]], renames: tuple[tuple[str, str], ...] = ()) -> ModelSpec:
    """With an RMSNorm before each half of a layer, and one RoPE for them all."""
    width, vocabulary, rope = config.hidden_size, config.vocab_size, _rope(config)
    if vocabulary > MAX_VOCABULARY:
        raise unsupported(f"a vocab_size above {MAX_VOCABULARY}")
    names = "input_layernorm", "post_attention_layernorm", "model.norm"
    first, second, last = (RmsNorm(name, width, config.rms_norm_eps) for name in names)
    specs = (LayerSpec(f"model.layers.{n}", first, mixer, second, ffn, rope) for n, (mixer, ffn) in enumerate(layers))
    return ModelSpec(
        name="",
        embedding=Param("model.embed_tokens.weight", (vocabulary, width), use=0),
        layers=tuple(specs),
        norm=last,
        head=Linear("lm_head", Vocabulary(vocabulary), width),
        tied=config.tie_word_embeddings,
        context=context(config),
        renames=(*_PREFIXES, *renames),
    )

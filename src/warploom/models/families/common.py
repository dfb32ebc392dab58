"""The parts that most families are made of, under Transformers' usual names."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from warploom.models.layers import Attention, Mlp
from warploom.models.shard import Columns, Fused, KvHeads, QueryHeads, Vocabulary
from warploom.models.spec import Ffn, LayerSpec, Linear, Mixer, ModelSpec, Param, RmsNorm, RopeSpec, unsupported
from warploom.ops.sample.choice import MAX_VOCABULARY
from warploom.runtime.checks import check_number

# Those of a configuration that `decoder`, `attention`, `windows` and `mlp` read.
FIELDS = {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "tie_word_embeddings", "hidden_act"}
FIELDS |= {"num_attention_heads", "num_key_value_heads", "head_dim", "sliding_window", "layer_types", "rms_norm_eps"}
FIELDS |= {"max_position_embeddings", "rope_parameters"}

FULL, SLIDING = "full_attention", "sliding_attention"
_ROPE_TYPES = "default", "linear", "llama3", "yarn", "longrope", "proportional"  # "dynamic" changes with the length
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"}
_ACTIVATIONS |= {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
# A layer's norms: before and after its mixer, and before and after its feed-forward block.
Norms = tuple[str | None, str | None, str | None, str | None]
PRE_NORMS: Norms = "input_layernorm", None, "post_attention_layernorm", None
# A checkpoint may have been saved from the model without its head, or from a wrapper, such as a multimodal model.
_WRAPPERS = r"^((language_)?model\.)*"
_PREFIXES = (_WRAPPERS + r"(?=embed_tokens|per_layer_|(layers|norm)\.)", "model."), (_WRAPPERS + r"(?=lm_head\.)", "")


def one_of(field: str, value: Any, supported: Collection[str]) -> str:
    if value not in supported:
        raise unsupported(f"{field} {value!r}", supported)
    return value


def activation(config: Any) -> str:
    field = "hidden_activation" if hasattr(type(config), "hidden_activation") else "hidden_act"
    return _ACTIVATIONS[one_of(field, getattr(config, field), _ACTIVATIONS)]


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def context(config: Any) -> int:
    """YaRN extends the original length whether or not `max_position_embeddings` was raised too."""
    given, positions = config.rope_parameters.get(FULL) or config.rope_parameters, config.max_position_embeddings
    if given.get("rope_type") != "yarn" or not given.get("factor"):
        return positions
    return max(positions, int(given["factor"] * given.get("original_max_position_embeddings", positions)))


def rope(config: Any, layer_type: str | None = None, *, partial: bool = False, interleaved: bool = False) -> RopeSpec:
    """layer_type: where each has parameters of its own. partial: whether the family obeys `partial_rotary_factor`."""
    if layer_type and (kind := config.rope_parameters.get("rope_type", "default")) != "default":
        raise unsupported(f"rope_type {kind!r} outside a layer type, which Transformers ignores: put it under {FULL}")
    given = (config.rope_parameters[layer_type] or {}) if layer_type else config.rope_parameters
    kind, fraction = one_of("rope_type", given.get("rope_type"), _ROPE_TYPES), given.get("partial_rotary_factor") or 1
    if fraction != 1 and not partial and kind != "proportional":  # whose frequencies are zero for the rest
        raise unsupported(f"partial_rotary_factor {fraction}")
    check_number("rope_theta", given.get("rope_theta"))

    def parameters(**length: int) -> tuple[tuple[float, ...], float]:
        dim = int(_head_dim(config) * fraction)
        with torch.device("cpu"):
            plain = 1.0 / given["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim), 1.0
            scaled = ROPE_INIT_FUNCTIONS.get(kind) if kind != "default" else None
            frequencies, scale = scaled(config, layer_type=layer_type, **length) if scaled else plain
        return tuple(frequencies.float().tolist()), scale

    spec = RopeSpec(*parameters(), interleaved, layer_type)
    if kind != "longrope":
        return spec
    original = given["original_max_position_embeddings"]
    return replace(spec, long=(original, parameters(seq_len=original + 1)[0]))


def windows(config: Any, *followed: str) -> list[int | None]:
    """Each layer's. followed: the layer types that the family's masks have, if the configuration has a window.

    Transformers' cache follows any `layer_types` or window, and so gives answers of its own where the masks do not.
    """
    window = getattr(config, "sliding_window", None)
    if not followed and window is not None and window < context(config):
        raise unsupported(f"sliding_window {window} in a {type(config).__name__.removesuffix('Config')}")
    followed = followed if followed and window is not None else (FULL,)
    kinds = [one_of("layer_types", kind, followed) for kind in getattr(config, "layer_types", None) or ()]
    if len(followed) == 1:
        kinds = [*followed] * config.num_hidden_layers
    return [window if kinds[index] == SLIDING else None for index in range(config.num_hidden_layers)]


def attention(
    config: Any,
    window: int | None,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    qk_norm: bool = False,
    offset: float = 0.0,
    fused: bool = False,
    **fields: Any,
) -> Attention:
    """offset: of the norms. fused: whether q, k and v are one matrix. fields: of `Attention`, such as its scale."""
    width, dim = config.hidden_size, _head_dim(config)
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise unsupported(f"num_key_value_heads {kv_heads}, which does not divide num_attention_heads {heads}")
    kv = KvHeads(kv_heads * dim, kv_heads)
    q = QueryHeads(heads * dim, heads, kv)
    rows = {"qkv_proj": Fused.of(q, kv, kv)} if fused else {"q_proj": q, "k_proj": kv, "v_proj": kv}
    qkv = tuple(Linear(name, outputs, width, bias=qkv_bias) for name, outputs in rows.items())
    norms = tuple(RmsNorm(name, dim, config.rms_norm_eps, offset) for name in ("q_norm", "k_norm") if qk_norm)
    output = Linear("o_proj", width, q, bias=output_bias)
    return replace(Attention("self_attn", qkv, output, kv, dim, dim**-0.5, window, norms), **fields)


def mlp(config: Any, *, bias: bool = False, fused: bool = False, width: int | None = None, name: str = "mlp") -> Mlp:
    """fused: whether gate and up are one matrix. width: in place of `intermediate_size`."""
    hidden, columns = config.hidden_size, Columns(width or config.intermediate_size)
    rows = {"gate_up_proj": Fused.of(columns, columns)} if fused else {"gate_proj": columns, "up_proj": columns}
    gate_up = tuple(Linear(part, outputs, hidden, bias=bias) for part, outputs in rows.items())
    return Mlp(name, gate_up, Linear("down_proj", hidden, columns, bias=bias), activation(config))


def decoder(
    config: Any,
    layers: Sequence[tuple[Mixer, Ffn]],
    renames: tuple[tuple[str, str], ...] = (),
    *,
    ropes: Sequence[RopeSpec | None] | None = None,
    norms: Norms = PRE_NORMS,
    offset: float = 0.0,
    **fields: Any,
) -> ModelSpec:
    """ropes: each layer's, if they are not all `rope(config)`. offset: of the norms. fields: of `ModelSpec`."""
    width, vocabulary, eps = config.hidden_size, config.vocab_size, config.rms_norm_eps
    if vocabulary > MAX_VOCABULARY:
        raise unsupported(f"a vocab_size above {MAX_VOCABULARY}")
    first, second, third, fourth = (RmsNorm(name, width, eps, offset) if name else None for name in norms)
    ropes = ropes or [rope(config)] * len(layers)
    return ModelSpec(
        name="",
        embedding=Param("model.embed_tokens.weight", (vocabulary, width), use=0),
        layers=tuple(
            LayerSpec(f"model.layers.{index}", first, mixer, second, third, ffn, fourth, ropes[index])
            for index, (mixer, ffn) in enumerate(layers)
        ),
        norm=RmsNorm("model.norm", width, eps, offset),
        head=Linear("lm_head", Vocabulary(vocabulary), width),
        tied=config.tie_word_embeddings,
        context=context(config),
        renames=(*_PREFIXES, *renames),
        **fields,
    )

"""The Llama family and its mixtures of experts on warploom's operators, reading a Transformers model's own weights."""

from typing import Any, Protocol

import torch
from torch import Tensor

from warploom.models.weights import Weight, form_of, named_weights, widened
from warploom.ops.attention.rope import Rope
from warploom.ops.linear.dispatch import linear
from warploom.ops.moe.dispatch import moe
from warploom.ops.moe.route import route
from warploom.ops.norm.api import Norm
from warploom.runtime.precision import exact_dtype

PAGE_TOKENS = 16
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
FULL, SLIDING = "full_attention", "sliding_attention"
ONE_WINDOW = "mistral", "mixtral", "qwen3_moe"  # whose layers all slide, or none
MIXTURES = {"mixtral": "num_local_experts", "qwen3_moe": "num_experts"}  # what each calls its number of experts


class Batch(Protocol):
    """The tokens of one forward pass, and the KV cache of their sequences."""

    @property
    def tokens(self) -> Tensor: ...

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Append k and v to that layer's cache, and attend to it with these options of `wl.paged_attention`."""


def _detached(weight: Weight) -> Weight:
    return weight.detach() if isinstance(weight, Tensor) else weight


class Projection:
    """Linear layers that read the same input, as one launch."""

    def __init__(self, *modules: Any, **options: Any) -> None:
        self.weights = tuple(_detached(module.weight) for module in modules)
        if len(set(map(form_of, self.weights))) > 1:  # as where a checkpoint leaves only some of them unquantised
            dtype = next(weight.dtype for weight in self.weights if isinstance(weight, Tensor))
            self.weights = tuple(widened(weight, dtype) for weight in self.weights)
        biases = tuple(None if getattr(module, "bias", None) is None else module.bias.detach() for module in modules)
        self.biases = biases if any(bias is not None for bias in biases) else None
        self.options = options

    def __call__(self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        return linear(x, self.weights, self.biases, residual=residual, out=out, constant_weight=True, **self.options)


def _rms(module: Any) -> Norm:
    return Norm.rms(module.weight.detach(), float(module.variance_epsilon))


def fresh_rotary(model: Any) -> Any:
    """`model.half()` rounds the frequencies of the model's own."""
    with torch.device("cpu"):
        return type(model.model.rotary_emb)(model.config)


def _rope(model: Any, positions: int) -> Rope:
    """Not by the module's own forward, whose matmul would round the positions under PyTorch's precision settings."""
    rotary = fresh_rotary(model)
    angles = torch.arange(positions, dtype=torch.float32, device="cpu")[:, None] * rotary.inv_freq.float()
    cos, sin = ((table * rotary.attention_scaling).to(model.device) for table in (angles.cos(), angles.sin()))
    return Rope(cos, sin)


def context_of(config: Any) -> int:
    """The most positions. YaRN extends the original length whether or not `max_position_embeddings` was raised too."""
    rope, positions = config.rope_parameters, config.max_position_embeddings
    if rope.get("rope_type") != "yarn" or not rope.get("factor"):
        return positions
    return max(positions, int(rope["factor"] * rope.get("original_max_position_embeddings", positions)))


def _window(config: Any, index: int) -> int | None:
    """From the configuration, as Transformers' masks are, since it may have changed since the layers were made."""
    slides = config.model_type in ONE_WINDOW or (config.model_type != "llama" and config.layer_types[index] == SLIDING)
    return config.sliding_window if slides else None


class Mlp:
    def __init__(self, mlp: Any, norm: Norm, activation: str) -> None:
        self.gate_up = Projection(mlp.gate_proj, mlp.up_proj, norm=norm, activation=activation, gated=True)
        self.down = Projection(mlp.down_proj)

    def pop_norm(self) -> Norm:
        return self.gate_up.options.pop("norm")

    def __call__(self, x: Tensor, out: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.down(self.gate_up(x), residual=residual, out=out)


class Mixture:
    """A shard has the whole router and some of the experts, and adds nothing for the others."""

    own_ids: Tensor | None = None  # in a shard: for each of the router's ids, its own, or -1

    def __init__(self, block: Any, norm: Norm, activation: str) -> None:
        self.norm: Norm | None = norm
        self.activation = activation
        self.router = Projection(block.gate)
        self.top_k, self.renormalize = block.gate.top_k, getattr(block.gate, "norm_topk_prob", True)
        self.experts = _detached(block.experts.gate_up_proj), _detached(block.experts.down_proj)

    def pop_norm(self) -> Norm | None:
        norm, self.norm = self.norm, None
        return norm

    def __call__(self, x: Tensor, out: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.norm(x) if self.norm else x
        logits = self.router(x, out=x.new_empty(len(x), self.router.weights[0].shape[0], dtype=exact_dtype(x.dtype)))
        ids, weights = route(logits, self.top_k, renormalize=bool(self.renormalize))
        ids = ids if self.own_ids is None else self.own_ids.index_select(0, ids.flatten()).view_as(ids)
        mixed = moe(x, *self.experts, ids, weights, activation=self.activation)
        return out.copy_(mixed) if residual is None else torch.add(mixed, residual, out=out)


class Layer:
    def __init__(self, layer: Any, index: int, config: Any, rope: Rope) -> None:
        attention, kind = layer.self_attn, Mixture if hasattr(layer.mlp, "experts") else Mlp
        self.qkv = Projection(attention.q_proj, attention.k_proj, attention.v_proj, norm=_rms(layer.input_layernorm))
        self.output = Projection(attention.o_proj)
        self.mlp = kind(layer.mlp, _rms(layer.post_attention_layernorm), ACTIVATIONS[config.hidden_act])
        self.qk_norm = (_rms(attention.q_norm), _rms(attention.k_norm)) if hasattr(attention, "q_norm") else None
        self.window = _window(config, index)
        # Layers of one kind launch the same kernels.
        self.kind = self.window, *((path, form_of(weight)) for path, weight in named_weights(layer))
        self.heads = [weight.shape[0] // attention.head_dim for weight in self.qkv.weights]
        self.index, self.rope, self.scale = index, rope, attention.scaling

    def attend(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.qkv(x).view(len(x), sum(self.heads), -1).split(self.heads, 1)
        options = {"qk_norm": self.qk_norm, "rope": self.rope, "scale": self.scale, "window": self.window}
        return batch.attend(self.index, q, k, v, **options).flatten(1)

    def __call__(self, hidden: Tensor, batch: Batch) -> None:
        self.output(self.attend(hidden, batch), residual=hidden, out=hidden)
        self.mlp(hidden, hidden, residual=hidden)


def _page_shape(model: Any) -> tuple[int, int, int]:
    attention = model.model.layers[0].self_attn  # of a shard too, which has fewer heads than its configuration
    return PAGE_TOKENS, attention.k_proj.weight.shape[0] // attention.head_dim, attention.head_dim


def page_bytes(model: Any) -> int:
    """Of one page's keys and values, in all the layers."""
    return len(model.model.layers) * 2 * torch.Size(_page_shape(model)).numel() * model.dtype.itemsize


def step_bytes(model: Any, rows: float) -> float:
    """Of the weights that a step reads. Its rows are taken to choose their experts evenly and independently."""
    config, total = model.config, 0.0
    for path, weight in (*named_weights(model.model.layers), *named_weights(model.lm_head)):
        idle = (1 - config.num_experts_per_tok / weight.shape[0]) ** rows if ".experts." in path else 0
        total += (1 - idle) * weight.nbytes
    return total


class Decoder:
    def __init__(self, model: Any, positions: int) -> None:
        layers, rope = model.model.layers, _rope(model, positions)
        self.embedding, self.vocabulary = model.model.embed_tokens.weight.detach(), model.config.vocab_size
        self.kv_shapes = [_page_shape(model)[1:]] * len(layers)
        self.layers = [Layer(layer, index, model.config, rope) for index, layer in enumerate(layers)]
        self.head = Projection(model.lm_head, norm=_rms(model.model.norm))

    def __call__(self, batch: Batch, hidden: Tensor) -> None:
        """Leaves the last layer's result in `hidden` [tokens, width], for the head."""
        torch.index_select(self.embedding, 0, batch.tokens, out=hidden)
        for layer in self.layers:
            layer(hidden, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

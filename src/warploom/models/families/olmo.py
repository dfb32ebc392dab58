from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from warploom.models.families.common import FIELDS, FULL, SLIDING, Norms, attention, decoder, mlp, rope, windows
from warploom.models.families.registry import family
from warploom.models.layers import Attention, Project
from warploom.models.spec import ModelSpec, RmsNorm, Site, Weights
from warploom.ops.norm.api import Norm
from warploom.runtime.precision import exact_dtype

_POST_NORMS: Norms = None, "post_attention_layernorm", None, "post_feedforward_layernorm"


@dataclass(frozen=True, kw_only=True)
class OlmoAttention(Attention):
    """Its norms of the queries and keys span all their heads, and so all the ranks."""

    wide_norms: tuple[RmsNorm, ...]

    def project(self, weights: Weights, site: Site) -> Project:
        project, norms = super().project(weights, site), [norm.bind(weights) for norm in self.wide_norms]
        copies = len(self.kv.replicas(site.shard)[1]) if site.shard.ranks > self.kv.heads else 1
        widths = self.qkv[0].outputs.size, self.kv.size * copies  # type: ignore[union-attr]

        def across_ranks(*parts: Tensor) -> list[Tensor]:
            exact = [part.to(exact_dtype(part.dtype)) for part in parts]
            shares = [part.square().sum(1, keepdim=True) / width for part, width in zip(exact, widths, strict=True)]
            triples = zip(exact, site.reduce(torch.stack(shares)), norms, strict=True)
            return [(x * (mean + norm.eps).rsqrt() * norm.weight).to(parts[0].dtype) for x, mean, norm in triples]

        def run(x: Tensor, norm: Norm | None) -> list[Tensor]:
            q, k, v = (each.flatten(1) for each in project(x, norm))
            q, k = across_ranks(q, k) if site.shard.ranks > 1 else (norms[0](q), norms[1](k))
            return [each.unflatten(1, (-1, self.head_dim)) for each in (q, k, v)]

        return run


def _olmo(config: Any, each: list[int | None], **options: Any) -> ModelSpec:
    def mixer(window: int | None) -> OlmoAttention:
        plain = attention(config, window, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
        norms = (
            RmsNorm(f"{name}_norm", at.outputs, config.rms_norm_eps) for name, at in zip("qk", plain.qkv, strict=False)
        )
        return OlmoAttention(**vars(plain), wide_norms=tuple(norms))

    return decoder(config, [(mixer(window), mlp(config)) for window in each], norms=_POST_NORMS, **options)


@family("olmo2", "Olmo2ForCausalLM", FIELDS | {"attention_bias"})
def olmo2(config: Any) -> ModelSpec:
    return _olmo(config, windows(config))


@family("olmo3", "Olmo3ForCausalLM", FIELDS | {"attention_bias"})
def olmo3(config: Any) -> ModelSpec:
    return _olmo(config, windows(config, FULL, SLIDING), ropes=[rope(config, kind) for kind in config.layer_types])

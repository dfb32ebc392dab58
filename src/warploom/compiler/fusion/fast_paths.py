"""Writes out the fast paths of torch.nn's Transformer layers, each of which reaches Dynamo's graph as one operator.

PyTorch's switch for them is global, so turning it off would change what other threads' models do.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from warploom.torch_private import aten

_PADDING = 1  # the mask type of [batch, keys]; the other is [batch, heads, queries, keys]


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    # Self-attention is known by identity, and then has one projection.
    q, k, v = [q.transpose(0, 1)] * 3 if q is k is v else [item.transpose(0, 1) for item in (q, k, v)]
    out, weights = functional.multi_head_attention_forward(
        *(q, k, v, width, heads, in_weight, in_bias, None, None, False, 0.0, out_weight, out_bias),
        training=False,
        key_padding_mask=mask if mask_type == _PADDING else None,
        attn_mask=None if mask is None or mask_type == _PADDING else mask.flatten(0, 1),
        need_weights=need_weights,
        average_attn_weights=average_weights,
    )
    return out.transpose(0, 1).contiguous(), weights


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    gelu: bool,
    norm_first: bool,
    eps: float,
    first_weight: Tensor,
    first_bias: Tensor,
    second_weight: Tensor,
    second_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        projections = in_weight, in_bias, out_weight, out_bias
        return _attention(x, x, x, width, heads, *projections, mask, need_weights=False, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, up_weight, up_bias)
        return functional.linear(functional.gelu(hidden) if gelu else hidden.relu(), down_weight, down_bias)

    for block, weight, bias in (attend, first_weight, first_bias), (feed_forward, second_weight, second_bias):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, eps)
    return x


WRITTEN_OUT: dict[Any, Callable[..., Any]] = {aten.multi_head_attention: _attention, aten.encoder_layer: _encoder_layer}

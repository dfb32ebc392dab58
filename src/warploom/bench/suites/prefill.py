"""Attention of a whole sequence to itself, against cuDNN and PyTorch's FlashAttention-2."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import warploom as wl
from warploom.bench import Refusal
from warploom.bench.suite import Case, Random, Suite, Variant

BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash2": SDPBackend.FLASH_ATTENTION}


def peer(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, *_: Tensor, causal: bool = False) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def stock(q: Tensor, k: Tensor, v: Tensor, *_: Tensor, causal: bool = False) -> Tensor:
    """Given fewer key heads in fp32, PyTorch would store the score matrix."""
    k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in (k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def check_heads(heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise Refusal(f"H must be a multiple of KV, but they are {heads} and {kv_heads}")


def attention(random: Random, batch: int, heads: int, kv_heads: int, length: int, dim: int, *, causal: bool) -> Case:
    check_heads(heads, kv_heads)
    return Case(
        inputs=lambda: tuple(random(batch, count, length, dim) for count in (heads, kv_heads, kv_heads)),
        ours=partial(wl.attention, causal=causal),
        peers={name: partial(peer, backend, causal=causal) for name, backend in BACKENDS.items()},
        flops=(2 if causal else 4) * batch * heads * length * length * dim,
        elements=2 * batch * (heads + kv_heads) * length * dim,
        stock=partial(stock, causal=causal),
    )


_CAUSAL = [(8, 32, 8, 512, 128), (4, 32, 8, 4096, 128), (1, 32, 8, 16384, 128)]
_FULL = [(16, 32, 8, 1024, 64), (4, 32, 8, 4096, 128)]
SUITE = Suite(
    "BxHxKVxLxD",
    {
        "causal": Variant(partial(attention, causal=True), _CAUSAL),
        "full": Variant(partial(attention, causal=False), _FULL),
    },
)

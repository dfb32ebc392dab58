"""Attention, against cuDNN and PyTorch's FlashAttention-2."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

import warploom as wl
from warploom.bench import Refusal
from warploom.bench.suite import Case, Random, Suite, Variant
from warploom.runtime.integers import ceil_div

PAGE_SIZE = 16
LATENT, ROTARY = 512, 64  # DeepSeek's columns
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


def prefill(random: Random, batch: int, heads: int, kv_heads: int, length: int, dim: int, *, causal: bool) -> Case:
    check_heads(heads, kv_heads)
    return Case(
        inputs=lambda: tuple(random(batch, count, length, dim) for count in (heads, kv_heads, kv_heads)),
        ours=partial(wl.attention, causal=causal),
        peers={name: partial(peer, backend, causal=causal) for name, backend in BACKENDS.items()},
        flops=(2 if causal else 4) * batch * heads * length * length * dim,
        elements=2 * batch * (heads + kv_heads) * length * dim,
        stock=partial(stock, causal=causal),
    )


def shuffled_cache(random: Random, lengths: Sequence[int], kv_heads: int, dim: int) -> tuple[Tensor, ...]:
    """k_pages, v_pages, page_table and kv_lengths."""
    counts = [ceil_div(length, PAGE_SIZE) for length in lengths]
    table = pad_sequence(list(torch.randperm(sum(counts)).split(counts)), batch_first=True)
    pages = (random(sum(counts), PAGE_SIZE, kv_heads, dim) for _ in "kv")
    return *pages, *(indices.to(random.device, torch.int32) for indices in (table, torch.tensor(lengths)))


def gather(pages: Tensor, table: Tensor, length: int) -> Tensor:
    """[sequences, kv_heads, length, dim]"""
    return pages[table].flatten(1, 2)[:, :length].transpose(1, 2).contiguous()


def decode(random: Random, batch: int, heads: int, kv_heads: int, length: int, dim: int) -> Case:
    """One new token a sequence. Warploom reads shuffled pages, and the peers get the same keys contiguous."""
    check_heads(heads, kv_heads)

    def inputs() -> tuple[Tensor, ...]:
        cache = shuffled_cache(random, [length] * batch, kv_heads, dim)
        return random(batch, heads, 1, dim), *(gather(pages, cache[2], length) for pages in cache[:2]), *cache

    return Case(
        inputs=inputs,
        ours=lambda q, _k, _v, *cache: wl.paged_attention(q[:, :, 0], *cache)[:, :, None],
        peers={name: partial(peer, backend) for name, backend in BACKENDS.items()},
        flops=4 * batch * heads * length * dim,
        elements=2 * batch * (kv_heads * length + heads) * dim,
        stock=stock,
    )


def skewed(random: Random, batch: int, heads: int, kv_heads: int, long: int, short: int, dim: int) -> Case:
    """Decoding one long sequence among short ones, against warploom itself on an even batch with as many keys."""
    check_heads(heads, kv_heads)
    lengths = [long] + [short] * (batch - 1)
    even = [(sum(lengths) + index) // batch for index in range(batch)]

    def one_by_one(q: Tensor, k_pages: Tensor, v_pages: Tensor, table: Tensor, *_: Tensor) -> Tensor:
        rows = [
            stock(query[None, :, None], gather(k_pages, row[None], length), gather(v_pages, row[None], length))
            for query, row, length in zip(q, table, lengths, strict=True)
        ]
        return torch.cat(rows)[:, :, 0]

    return Case(
        inputs=lambda: (
            random(batch, heads, dim),
            *shuffled_cache(random, lengths, kv_heads, dim),
            *shuffled_cache(random, even, kv_heads, dim),
        ),
        ours=lambda q, *caches: wl.paged_attention(q, *caches[:4]),
        peers={"even": lambda q, *caches: wl.paged_attention(q, *caches[4:])},
        flops=4 * heads * sum(lengths) * dim,
        elements=2 * (kv_heads * sum(lengths) + batch * heads) * dim,
        stock=one_by_one,
    )


def latent(random: Random, batch: int, heads: int, length: int) -> Case:
    """DeepSeek's decoding, against two matmuls on contiguous latents. PyTorch's fused kernels take no such head."""
    dim = LATENT + ROTARY

    def inputs() -> tuple[Tensor, ...]:
        pages, _, table, lengths = shuffled_cache(random, [length] * batch, 1, dim)
        return random(batch, heads, dim), gather(pages, table, length)[:, 0], pages, table, lengths

    def matmuls(q: Tensor, latents: Tensor, *_: Tensor) -> Tensor:
        return (q @ latents.mT * dim**-0.5).softmax(-1) @ latents[..., :LATENT]

    return Case(
        inputs=inputs,
        ours=lambda q, _, pages, *indices: wl.paged_attention(q, pages, pages[..., :LATENT], *indices),
        peers={"matmuls": matmuls},
        flops=2 * batch * heads * length * (dim + LATENT),
        elements=batch * (length * dim + heads * (dim + LATENT)),
        stock=matmuls,
    )


_CAUSAL = Variant(partial(prefill, causal=True), [(8, 32, 8, 512, 128), (4, 32, 8, 4096, 128), (1, 32, 8, 16384, 128)])
_FULL = Variant(partial(prefill, causal=False), [(16, 32, 8, 1024, 64), (4, 32, 8, 4096, 128)])
_DECODE_SHAPES = [(1, 32, 8, 1024, 128), (1, 32, 8, 32768, 128), (16, 32, 8, 2048, 64), (64, 32, 8, 4096, 128)]
PREFILL = Suite("BxHxKVxLxD", {"causal": _CAUSAL, "full": _FULL})
PAGED_DECODE = Suite("BxHxKVxLxD", {"plain": Variant(decode, _DECODE_SHAPES)})
LATENT_DECODE = Suite("BxHxL", {"plain": Variant(latent, [(128, 16, 4096), (64, 128, 4096)])})
PAGED_SKEW = Suite("BxHxKVxLONGxSHORTxD", {"one_long": Variant(skewed, [(64, 32, 8, 32768, 128, 128)])})

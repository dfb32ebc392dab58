"""One new token a sequence. Warploom reads shuffled pages, and the peers get the same keys contiguous."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import warploom as wl
from warploom.bench.suite import Case, Random, Suite, Variant
from warploom.bench.suites.prefill import BACKENDS, check_heads, peer, stock
from warploom.runtime.integers import ceil_div

PAGE_SIZE = 16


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


_SHAPES = [(1, 32, 8, 1024, 128), (1, 32, 8, 32768, 128), (16, 32, 8, 2048, 64), (64, 32, 8, 4096, 128)]
SUITE = Suite("BxHxKVxLxD", {"plain": Variant(decode, _SHAPES)})

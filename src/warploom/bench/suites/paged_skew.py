"""Decoding one long sequence among short ones, against warploom itself on an even batch with as many keys."""

import torch
from torch import Tensor

import warploom as wl
from warploom.bench.suite import Case, Random, Suite, Variant
from warploom.bench.suites.paged_decode import gather, shuffled_cache
from warploom.bench.suites.prefill import check_heads, stock


def skewed(random: Random, batch: int, heads: int, kv_heads: int, long: int, short: int, dim: int) -> Case:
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


SUITE = Suite("BxHxKVxLONGxSHORTxD", {"one_long": Variant(skewed, [(64, 32, 8, 32768, 128, 128)])})

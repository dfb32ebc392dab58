"""The KV cache."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.engine.pages import PAGE_TOKENS
from warploom.ops.attention.paged import paged_attention


def page_bytes(kv_shapes: Iterable[tuple[int, int]], dtype: torch.dtype) -> int:
    """Of one page's keys and values, in all the layers."""
    return sum(2 * PAGE_TOKENS * heads * head_dim for heads, head_dim in kv_shapes) * dtype.itemsize


class PagedBatch(NamedTuple):
    """What one forward pass sees of the cache. Only `KVCache.fence` makes one."""

    tokens: Tensor
    layers: list[tuple[Tensor, ...]]
    block_table: Tensor
    lengths: Tensor
    query_starts: Tensor | None  # None when each sequence has one token

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        cached = *self.layers[layer], self.block_table, self.lengths
        return paged_attention(q, *cached, query_starts=self.query_starts, k=k, v=v, constant_cache=True, **options)


class KVCache:
    def __init__(self, kv_shapes: Iterable[tuple[int, int]], pages: int, like: Tensor) -> None:
        """kv_shapes: each layer's KV heads and head size. like: has the dtype and the device."""
        self.layers = [like.new_empty(2, pages, PAGE_TOKENS, *shape).unbind() for shape in kv_shapes]

    def fence(
        self, ids: Tensor, sources: Tensor, block_table: Tensor, lengths: Tensor, query_starts: Tensor | None
    ) -> PagedBatch:
        """Begin a forward pass of the tokens `ids[sources]`.

        Our kernels overlap by PDL, and with `constant_cache` attention reads pages before the kernel ahead has ended.
        So an ordinary kernel, which waits for all earlier writes, must part two passes. The gather is that kernel.
        """
        return PagedBatch(ids.index_select(0, sources), self.layers, block_table, lengths, query_starts)

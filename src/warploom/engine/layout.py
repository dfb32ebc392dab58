"""Where the layers' state lies. All of it is in blocks of one size, so no kind of layer can strand memory.

Layers that keep their state for equally long form groups, of as many as fit a block. A group of attention layers takes
a block for each page of a sequence, and a group of recurrent ones a block for the whole sequence.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.models.state import KvSpec, Recurrent, RecurrentSpec, StateSpec
from warploom.ops.attention.paged import paged_attention
from warploom.runtime.checks import MAX_EXTENT
from warploom.runtime.integers import ceil_div, round_up

PAGE_TOKENS = 16  # or a multiple, where a page must be as large as a recurrent state
WHOLE = MAX_EXTENT  # the reach of full attention
_ALIGNMENT = 16
_PADDING = 1 / 8  # of a kind's blocks. Less is not worth more groups, each of which has a table to upload.


def _tensors(spec: StateSpec, tokens: int, dtype: torch.dtype) -> list[tuple[tuple[int, ...], torch.dtype]]:
    if isinstance(spec, KvSpec):
        return [((tokens, spec.kv_heads, dim), dtype) for dim in (spec.head_dim, spec.value_dim) if spec.kv_heads]
    return [(shape, torch.promote_types(least or dtype, dtype)) for shape, least in spec.tensors]


def _sizes(spec: StateSpec, tokens: int, dtype: torch.dtype) -> list[int]:
    return [round_up(math.prod(shape) * kind.itemsize, _ALIGNMENT) for shape, kind in _tensors(spec, tokens, dtype)]


def step_bytes(spec: StateSpec, length: int, dtype: torch.dtype) -> int:
    """Of a layer's state, that the last token of a sequence must move. A recurrent state is read and written."""
    if isinstance(spec, RecurrentSpec):
        return 2 * sum(_sizes(spec, length, dtype))
    return sum(_sizes(spec, min(length, spec.window or length), dtype))


def _packed(sizes: dict[int, int], block_bytes: int) -> list[list[int]]:
    """Layers of these sizes, in groups that each fit a block."""
    groups: list[list[int]] = []
    room = 0
    for layer, size in sizes.items():
        if size > room:
            groups.append([])
            room = block_bytes
        groups[-1].append(layer)
        room -= size
    return groups


class Layout:
    """Made from the specs of rank 0, which are the largest, so that every rank counts the same blocks."""

    def __init__(self, specs: Sequence[StateSpec], dtype: torch.dtype, page_tokens: int = PAGE_TOKENS) -> None:
        self.page_tokens, self.dtype = page_tokens, dtype
        self.sizes = [_sizes(spec, page_tokens, dtype) for spec in specs]
        kinds: dict[float, dict[int, int]] = defaultdict(dict)  # by window, with recurrent layers last
        for layer, spec in enumerate(specs):
            if size := sum(self.sizes[layer]):
                kinds[spec.window or WHOLE if isinstance(spec, KvSpec) else math.inf][layer] = size

        def cost(block: int) -> tuple[float, int, int]:
            counts = [len(_packed(kind, block)) for kind in kinds.values()]
            used = min(sum(kind.values()) / (n * block) for kind, n in zip(kinds.values(), counts, strict=True))
            return max(_PADDING, 1 - used), sum(counts), block

        largest = max(map(sum, self.sizes))
        choices = {size for kind in kinds.values() for size in (largest, *accumulate(kind.values())) if size >= largest}
        self.padding, _, self.block_bytes = min(map(cost, choices))
        groups = [(window, group) for window in sorted(kinds) for group in _packed(kinds[window], self.block_bytes)]
        self.groups = [group for _, group in groups]
        # For each group of attention layers, how many pages back the first token of a page can see.
        self.reaches = [WHOLE if w == WHOLE else self.pages(int(w) - 1) for w, _ in groups if w < math.inf]
        self.state_blocks = len(groups) - len(self.reaches)

    @classmethod
    def fitting(cls, specs: Sequence[StateSpec], dtype: torch.dtype) -> "Layout":
        """With the smallest pages that fill their blocks."""
        page = sum(sum(_sizes(spec, PAGE_TOKENS, dtype)) for spec in specs if isinstance(spec, KvSpec))
        state = max((sum(_sizes(spec, 0, dtype)) for spec in specs if isinstance(spec, RecurrentSpec)), default=1)
        multiples = range(1, ceil_div(state, page or state) + 1)
        return min((cls(specs, dtype, n * PAGE_TOKENS) for n in multiples), key=lambda layout: layout.padding)

    def pages(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_tokens)

    def blocks(self, tokens: int, step_tokens: int) -> int:
        """The most that a sequence needs at once, on its way to that length."""
        pages, ahead = self.pages(tokens), self.pages(step_tokens) + 1
        return sum(min(pages, reach + ahead) for reach in self.reaches) + self.state_blocks


class Rows(NamedTuple):
    """An arena as one matrix, so that a single kernel gathers whole blocks, however many layers they have."""

    memory: Tensor
    blocks: int
    first: Tensor  # the rows of block 0
    strides: Tensor  # how far each lies from the same row of the next block

    @classmethod
    def allocate(cls, cuts: list[int], blocks: int, device: torch.device) -> tuple["Rows", dict[int, Tensor]]:
        """Also returns the slices, in which a block is cut at these bytes."""
        width, memory = math.gcd(*cuts), torch.empty(blocks * cuts[-1], dtype=torch.uint8, device=device)
        rows = [(a * blocks + at, b - a) for a, b in pairwise(cuts) for at in range(0, b - a, width)]
        first, strides = torch.tensor(rows, device=device).T // width
        slices = {a: memory[a * blocks : b * blocks].view(blocks, b - a) for a, b in pairwise(cuts)}
        return cls(memory.view(-1, width).view(torch.int64), blocks, first, strides), slices

    def of(self, blocks: Tensor) -> Tensor:
        return (self.first + blocks[:, None] * self.strides).flatten()


class Arena:
    """The blocks' memory, as each layer's tensors, whose first axis is the block."""

    def __init__(
        self, layout: Layout, specs: Sequence[StateSpec], blocks: int, device: torch.device, *, joined: bool = False
    ) -> None:
        """specs: this rank's. joined: in one allocation, which gives it `rows`."""
        self.paged = len(layout.reaches)
        self.group_of = {layer: index for index, group in enumerate(layout.groups) for layer in group}
        spans: list[Any] = []
        for group in layout.groups:
            tensors = [
                (layer, *each) for layer in group for each in _tensors(specs[layer], layout.page_tokens, layout.dtype)
            ]
            ends = accumulate((size for layer in group for size in layout.sizes[layer]), initial=0)
            spans += zip(pairwise(ends), tensors, strict=True)
        # A block is stored in as many slices as its tensors allow, so that one layer's pages lie close, for the TLB.
        places = {span for span, _ in spans}
        cuts = sorted({at for span in places for at in span if not any(start < at < end for start, end in places)})
        if joined:
            self.rows, slices = Rows.allocate(cuts, blocks, device)
        else:
            slices = {a: torch.empty(blocks, b - a, dtype=torch.uint8, device=device) for a, b in pairwise(cuts)}
        self.layers: list[tuple[Tensor, ...]] = [()] * len(specs)
        for (start, end), (layer, shape, dtype) in spans:
            cut = max(at for at in slices if at <= start)
            room = slices[cut][:, start - cut : end - cut].view(dtype)
            self.layers[layer] += (room[:, : math.prod(shape)].unflatten(1, shape),)

    def fence(self, ids: Tensor, sources: Tensor, *sequences: Any) -> "PagedBatch":
        """Begin a forward pass of the tokens `ids[sources]`. sequences: the last fields of a `PagedBatch`.

        Our kernels overlap by PDL, and with `constant_cache` attention reads pages before the kernel ahead has ended.
        So an ordinary kernel, which waits for all earlier writes, must part two passes. The gather is that kernel.
        """
        return PagedBatch(ids.index_select(0, sources), self, *sequences)


class PagedBatch(NamedTuple):
    """What one forward pass sees of the cache. Only `Arena.fence` makes one."""

    tokens: Tensor
    arena: Arena
    block_tables: Tensor  # [sequences, pages * groups of attention layers], as `Sequence.block_table`
    states: Tensor  # [2, recurrent groups, sequences]: the blocks to write, and those to read
    lengths: Tensor
    query_starts: Tensor | None  # None when each sequence has one token

    def attend(self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, **options: Any) -> Tensor:
        arena = self.arena
        k_pages, v_pages = arena.layers[layer]
        cached = k_pages, v_pages, self.block_tables[:, arena.group_of[layer] :: arena.paged], self.lengths
        unwritten = k is not None  # otherwise another layer has appended to these pages in this pass
        return paged_attention(
            q, *cached, query_starts=self.query_starts, k=k, v=v, constant_cache=unwritten, **options
        )

    def recurrent(self, layer: int) -> Recurrent:
        slots, sources = self.states[:, self.arena.group_of[layer] - self.arena.paged]
        return Recurrent(self.arena.layers[layer], slots, sources, self.query_starts)

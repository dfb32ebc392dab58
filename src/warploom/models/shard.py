"""Tensor parallelism: the axes along which weights are split, and a rank's part of each."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import VECTOR


class Shard(NamedTuple):
    rank: int = 0
    ranks: int = 1
    k_block: int = 64  # columns that stay together if they can: a GEMM's K block, or those that share a scale

    def check_divides(self, field: str, count: int) -> None:
        if count < self.ranks:
            raise ValueError(f"group has {self.ranks} ranks, but the model's {field} is {count}: each needs one")


def _even_part(count: int, parts: int, index: int, unit: int = 1) -> range:
    """Of `count` things that are each `unit` long. The first parts are the larger."""
    size, larger = divmod(count, parts)
    return range((index * size + min(index, larger)) * unit, ((index + 1) * size + min(index + 1, larger)) * unit)


@dataclass(frozen=True)
class Split:
    """An axis of a weight, of which each rank has a part."""

    size: int

    def part(self, shard: Shard) -> range:
        raise NotImplementedError


@dataclass(frozen=True)
class Fused(Split):
    """Several axes end to end, such as q, k and v. A weight that has it is loaded as a tuple of blocks."""

    blocks: tuple[Split, ...]

    @classmethod
    def of(cls, *blocks: Split) -> Self:
        return cls(sum(block.size for block in blocks), blocks)

    def parts(self, shard: Shard) -> list[range]:
        starts = accumulate((block.size for block in self.blocks), initial=0)
        parts = (block.part(shard) for block in self.blocks)
        return [range(start + part.start, start + part.stop) for part, start in zip(parts, starts, strict=False)]


@dataclass(frozen=True)
class Experts(Split):
    field: str  # the configuration's name for their number

    def part(self, shard: Shard) -> range:
        shard.check_divides(self.field, self.size)
        return _even_part(self.size, shard.ranks, shard.rank)


class Columns(Split):
    """An MLP's width, cut so that blocks stay whole, or at least so that TMA can address a view."""

    def part(self, shard: Shard) -> range:
        shard.check_divides("intermediate_size", self.size)
        unit = next(unit for unit in (shard.k_block, VECTOR, 1) if self.size // unit >= shard.ranks)
        part = _even_part(ceil_div(self.size, unit), shard.ranks, shard.rank, unit)
        return range(part.start, min(part.stop, self.size))


class Vocabulary(Split):
    """The ranks' logits are gathered in equal, aligned parts, of which the last may not be full."""

    def padded(self, shard: Shard) -> int:
        return ceil_div(self.size, shard.ranks * VECTOR) * VECTOR

    def part(self, shard: Shard) -> range:
        return range(self.size)[shard.rank * self.padded(shard) :][: self.padded(shard)]


@dataclass(frozen=True)
class KvHeads(Split):
    """Keys' or values' heads, end to end. If there are fewer than ranks, each is replicated on several."""

    heads: int

    def part(self, shard: Shard) -> range:
        if shard.ranks <= self.heads:
            return _even_part(self.heads, shard.ranks, shard.rank, self.size // self.heads)
        return _even_part(self.heads, self.heads, self.replicas(shard)[0], self.size // self.heads)

    def replicas(self, shard: Shard) -> tuple[int, range]:
        """The head that a rank has, and all the ranks that have it."""
        owners = (_even_part(shard.ranks, self.heads, head) for head in range(self.heads))
        return next((head, ranks) for head, ranks in enumerate(owners) if shard.rank in ranks)


@dataclass(frozen=True)
class QueryHeads(Split):
    """A rank has the queries of its KV heads. Ranks that have the same KV head divide its queries."""

    heads: int
    kv: KvHeads

    def part(self, shard: Shard) -> range:
        shard.check_divides("num_attention_heads", self.heads)
        head_dim, group = self.size // self.heads, self.heads // self.kv.heads
        if shard.ranks <= self.kv.heads:
            return _even_part(self.kv.heads, shard.ranks, shard.rank, group * head_dim)
        kv_head, ranks = self.kv.replicas(shard)
        first, part = kv_head * group * head_dim, _even_part(group, len(ranks), ranks.index(shard.rank), head_dim)
        return range(first + part.start, first + part.stop)

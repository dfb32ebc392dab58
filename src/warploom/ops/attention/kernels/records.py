"""Attention's tensors as the structs that indexing.cuh and norm_rope.cuh read."""

from warploom.gemm.norm import NormLayout
from warploom.ops.attention.problem import Dense, Paged, Tables
from warploom.runtime.arguments import Address, Long, Record, view
from warploom.runtime.checks import MAX_EXTENT
from warploom.runtime.layout import VECTOR, Layout


def by_token(tensor: Layout) -> Layout:
    """[batch, heads, length, dim] as [batch, length, heads, dim]."""
    (batch, heads, length, dim), (outer, head, token, column) = tensor.shape, tensor.strides
    return tensor._replace(shape=(batch, length, heads, dim), strides=(outer, token, head, column))


def heads(name: str, tensor: Layout) -> Record:
    """[..., heads, dim], with a batch or page and a token before those."""
    outer, token, head, column = (0, 0, *tensor.strides)[-4:]
    return Record(
        name,
        VECTORS=tensor.whole_vectors(VECTOR),
        data=Address.of(tensor),
        outer_stride=Long(outer),
        token_stride=Long(token),
        head_stride=Long(head),
        column_stride=Long(column),
    )


def indices(name: str, tensor: Layout, constant: bool = False) -> Record:
    strides = (*tensor.expand(tensor.shape).strides, 0, 0)[:3]
    return Record(name, CONSTANT=constant, data=Address.of(tensor), strides=list(map(Long, strides)))


def max_keys(problem: Dense | Paged) -> int:
    if isinstance(problem, Dense):
        return problem.k.shape[2]
    return min(problem.page_table.shape[1] * problem.k_pages.shape[1], MAX_EXTENT)


def batch(problem: Dense | Paged) -> Record:
    if isinstance(problem, Dense):
        sequences, _, tokens, _ = problem.q.shape
        return Record("Batch", PAGED=False, VARLEN=False, sequences=sequences, tokens=tokens, keys=max_keys(problem))
    return Record(
        "Batch",
        PAGED=True,
        VARLEN=bool(problem.query_starts),
        table=indices("PageTable", problem.page_table, bool(problem.settled)),
        lengths=indices("Lengths", problem.kv_lengths, bool(problem.settled)),
        starts=problem.query_starts and indices("Starts", problem.query_starts),
        sequences=problem.kv_lengths.shape[0],
        tokens=problem.q.shape[0],
        keys=max_keys(problem),
        pages=problem.k_pages.shape[0],
        PAGE_SIZE=problem.k_pages.shape[1],
    )


def _norm(name: str, norm: NormLayout | None) -> Record:
    return norm.record(name) if norm else Record("NoNorm", unused=0)


def qkv(
    *,
    q: Layout | None = None,
    q_out: Layout | None = None,
    k: Layout | None = None,
    v: Layout | None = None,
    q_norm: NormLayout | None = None,
    k_norm: NormLayout | None = None,
    rope: Tables | None = None,
) -> Record:
    """This call's Q, K and V, with their norms and RoPE."""
    tables = Record(
        "Rope",
        ROTATES=bool(rope),
        INTERLEAVED=bool(rope and rope.interleaved),
        cos=rope and view("Cosines", rope.cos, general=True),
        sin=rope and view("Sines", rope.sin, general=True),
        positions=min(rope.cos.shape[0], MAX_EXTENT) if rope else 0,
        pairs=rope.cos.shape[1] if rope else 0,
    )
    return Record(
        "Qkv",
        q=q and heads("NewQ", q),
        q_out=q_out and heads("PreparedQ", q_out),
        k=k and heads("NewK", k),
        v=v and heads("NewV", v),
        q_norm=_norm("Q", q_norm),
        k_norm=_norm("K", k_norm),
        rope=tables,
    )

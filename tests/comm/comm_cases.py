"""Calls and their right answers, written once for Gloo ranks in CI and for the kernels on a GPU.

A case is a generator that takes a communicator. It prepares, yields, calls, yields, checks, and returns any tensors
that must have the same bits on every rank. Local ranks go through each stage together, from one thread.
"""

import functools
import itertools
import math

import torch

import warploom as wl

F32, F16, BF16 = FLOATS = torch.float32, torch.float16, torch.bfloat16
LAYOUTS = ("plain", "peer", "misaligned", "peer view", "padded rows", "transposed")
CANARY, MARGIN = 0x5A, 64


def alone(case, comm, *args, **options):
    stages = case(comm, *args, **options)
    try:
        while True:
            next(stages)
    except StopIteration as stop:
        return stop.value


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(*(t.contiguous().view(-1).view(torch.uint8) for t in (a.cpu(), b.cpu())))


def assert_agree(results):
    for others in results[1:]:
        assert all(map(same_bits, results[0] or (), others or ())), "the ranks' bits differ"


def in_step(case, ranks, *args, **options):
    running, results = [case(rank, *args, **options) for rank in ranks], []
    while not results:
        for rank, stages in zip(ranks, running, strict=True):
            with torch.cuda.stream(rank.stream):
                try:
                    next(stages)
                except StopIteration as stop:
                    results.append(stop.value)
        torch.cuda.synchronize()
        for rank in ranks:
            rank.check()
    assert_agree(results)


class Placed:
    """A tensor among canaries. A "mixed" layout differs from rank to rank."""

    def __init__(self, comm, values, layout):
        layout = LAYOUTS[comm.rank % len(LAYOUTS)] if layout == "mixed" else layout
        shape, pad = values.shape, 8 * (layout == "padded rows" and values.dim() > 0)
        stored = shape[::-1] if layout == "transposed" else (*shape[:-1], shape[-1] + pad) if pad else shape
        start, count = MARGIN + (layout in ("misaligned", "peer view")), math.prod(stored)
        size = (start + count + MARGIN) * values.element_size()
        # Between processes `empty` is collective, so every rank calls it whatever its layout.
        peer = comm.empty(size, dtype=torch.uint8) if comm.stream is None or "peer" in layout else None
        self.buffer = peer if "peer" in layout else torch.empty(size, dtype=torch.uint8, device=comm.device)
        tensor = self.buffer.fill_(CANARY).view(values.dtype)[start : start + count].view(stored)
        if layout == "transposed":
            tensor = tensor.permute(tuple(reversed(range(len(shape)))))
        self.tensor = (tensor[..., : shape[-1]] if pad else tensor).copy_(values)

    def result(self):
        values = self.tensor.cpu().clone()
        self.tensor.copy_(torch.full((values.element_size(),), CANARY, dtype=torch.uint8).view(values.dtype)[0])
        assert (self.buffer == CANARY).all(), "bytes outside the tensor changed"
        return values


@functools.lru_cache(4)
def noise(ranks, shape, dtype, seed=0):
    """Any bits at all where the dtype is only moved."""
    generator = torch.Generator().manual_seed(seed)
    if dtype in FLOATS:
        return torch.randn(ranks, *shape, generator=generator).to(dtype)
    count = ranks * math.prod(shape) * dtype.itemsize
    return torch.randint(250, 258, (count,), generator=generator).byte().view(dtype).view(ranks, *shape)


def exact(values, op):
    return {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}[op](values.double(), 0)


def assert_reduced(result, values, op):
    """One rounding to the dtype, after sums in fp32."""
    truth, info = exact(values, op), torch.finfo(result.dtype)
    slack = values.double().abs().sum(0) * len(values) * 2**-24 / (len(values) if op == "avg" else 1)
    allowed = 0 if op in ("max", "min") else truth.abs().clamp(min=info.tiny) * info.eps / 2 + slack
    assert ((result.double() - truth).abs() <= allowed).all()


def all_reduce(comm, shape, dtype=BF16, op="sum", algorithm="auto", layout="plain"):
    values = noise(comm.size, shape, dtype)
    placed = Placed(comm, values[comm.rank], layout)
    yield
    outcome = comm.all_reduce(placed.tensor, op, algorithm=algorithm)
    yield
    assert_reduced(result := placed.result(), values, op)
    assert (outcome.normed, outcome.scale.item(), outcome.overflowed.item()) == (None, 1, False)
    return (result,)


def special_values(comm, dtype, op, algorithm):
    """Zeros of both signs, subnormals, infinities and NaNs, among them the bits of one-shot's sentinel."""
    integer = torch.int32 if dtype == F32 else torch.int16
    low = torch.iinfo(integer).min
    specials = torch.tensor([0, low, 1, low + 1, -1], dtype=integer).view(dtype)
    specials = torch.cat([specials, torch.tensor([math.nan, math.inf, -math.inf, 1], dtype=dtype)])
    pairs = torch.cartesian_prod(*[torch.arange(len(specials))] * 2).repeat_interleave(16, 0)
    values = torch.stack([specials[pairs[:, int(rank == 1)]] for rank in range(comm.size)])
    tensor = values[comm.rank].to(comm.device).clone()
    yield
    comm.all_reduce(tensor, op, algorithm=algorithm)
    yield
    truth, result = exact(values, op).to(dtype), tensor.cpu()
    assert torch.equal(result.isnan(), truth.isnan())
    assert torch.equal(result.nan_to_num(), truth.nan_to_num())
    if op == "sum":
        negative_zeros = (values.view(integer) == low).all(0)
        assert torch.equal(result.signbit()[truth == 0], negative_zeros[truth == 0])
    return (result,)


def overflow(comm, dtype, policy, algorithm="auto", count=50_000, op="sum", residual=False):
    """Two elements overflow, far from one another. The next call is unaffected."""
    largest = torch.finfo(dtype).max
    values = noise(comm.size, (count,), dtype).clone()
    values[:, 5], values[:, -1] = largest * 0.75, -largest * 0.75
    tensor = values[comm.rank].to(comm.device).clone()
    extra = torch.full_like(tensor, 2) if residual else None
    calm = torch.ones_like(tensor)
    yield
    outcome = comm.all_reduce(tensor, op, algorithm=algorithm, overflow=policy, residual=extra)
    after = comm.all_reduce(calm, algorithm=algorithm, overflow=policy)
    yield
    scale, result = outcome.scale.item(), tensor.cpu()
    truth = exact(values, op) + 2 * residual
    assert outcome.overflowed.item() == (op == "sum")
    if policy == "scale":
        assert math.log2(scale) % 1 == 0 and 1 / 32 <= scale <= 1
    else:
        assert scale == 1
        truth = truth.clamp(-largest, largest) if policy == "saturate" else truth.to(dtype).double()
    torch.testing.assert_close(result.double() / scale, truth, rtol=2 * torch.finfo(dtype).eps, atol=0.04)
    assert (after.scale.item(), after.overflowed.item()) == (1, False) and (calm == comm.size).all()
    return result, outcome.scale.cpu()


def near_largest(dtype):
    """Two of these overflow, and their sums are exact."""
    return 0.75 * 2.0 ** math.frexp(torch.finfo(dtype).max)[1]


def no_overflow_on_the_way(comm, dtype, algorithm):
    """In whichever order the ranks are added, some elements meet terms of one sign first. The rest are ordinary."""
    signs = torch.tensor([1.0] * (comm.size - comm.size // 2) + [-1.0] * (comm.size // 2), dtype=torch.float64)
    values = noise(comm.size, (comm.size, 3000), dtype).mul(8).round().double()
    for shift in range(comm.size):
        values[:, :, 1000 + shift :: 37] = signs.roll(shift)[:, None, None] * near_largest(dtype)
    tensor, parts = (values[comm.rank].to(comm.device, dtype) for _ in range(2))
    part = torch.empty_like(parts[0])
    yield
    outcome = comm.all_reduce(tensor, algorithm=algorithm)
    comm.reduce_scatter(part, parts)
    yield
    assert torch.equal(tensor.cpu().double(), values.sum(0)) and torch.equal(part, tensor[comm.rank])
    assert (outcome.scale.item(), outcome.overflowed.item()) == (1, False)


def brought_back(comm, dtype, algorithm, kind, residual, op="sum", policy="inf", layout="plain"):
    """In two rows of many, the sum is too large. A residual cancels that in one, and adds to it in the other."""
    largest, huge, shape = torch.finfo(dtype).max, near_largest(dtype), (70, 520)
    values, extra = noise(comm.size, shape, dtype).mul(8).round().double(), torch.zeros(shape, dtype=torch.float64)
    pattern = torch.tensor([1, -1, 0.5, 0.25], dtype=torch.float64).repeat(shape[1] // 4) * huge
    values[:, [3, 68]] = 0
    values[:2, [3, 68]], extra[3], extra[68], extra[5] = pattern, -pattern, pattern, 2
    placed = Placed(comm, values[comm.rank].to(dtype), layout)
    added = extra.to(comm.device, dtype) if residual else None

    def make(weight):
        return {"rms": wl.Norm.rms(weight, 1e-5), "layer": wl.Norm.layer(weight, None, 1e-5), "none": None}[kind]

    norm = make(torch.ones(shape[1], dtype=dtype, device=comm.device))
    yield
    outcome = comm.all_reduce(placed.tensor, op, algorithm=algorithm, residual=added, norm=norm, overflow=policy)
    yield
    truth, scale = exact(values, op) + extra * residual, outcome.scale.item()
    assert outcome.overflowed.item() and (scale < 1) == (policy == "scale")
    truth = truth.clamp(-largest, largest) if policy == "saturate" else truth
    result = placed.result()
    assert torch.equal(result, (truth * scale).to(dtype))
    if norm is not None:
        normed = outcome.normed.cpu().double()
        torch.testing.assert_close(normed, make(None)(truth), rtol=torch.finfo(dtype).eps, atol=1e-5)
    return (result,)


def fused(comm, shape, dtype=BF16, kind="rms", algorithm="auto", layout="plain", residual=True, policy="inf"):
    values = noise(comm.size, shape, dtype) * (torch.finfo(dtype).max / 8 if policy == "scale" else 1)
    extra = noise(1, shape, dtype, seed=1)[0]
    weight, bias = noise(2, shape[-1:], F32 if "fp32" in kind else dtype, seed=2)
    make = {
        "rms": lambda w, b: wl.Norm.rms(w, 1e-5),
        "gemma fp32": lambda w, b: wl.Norm.rms(w, 1e-2, offset=1.0),
        "bare": lambda w, b: wl.Norm.rms(None, 1e-5),
        "layer": lambda w, b: wl.Norm.layer(w, b, 1e-5),
        "layer fp32": lambda w, b: wl.Norm.layer(w, b, 1e-5),
        "none": lambda w, b: None,
    }[kind]
    placed, added = Placed(comm, values[comm.rank], layout), Placed(comm, extra, layout)
    parameters = [Placed(comm, each, "misaligned" if layout == "misaligned" else "plain") for each in (weight, bias)]
    unfused = values[comm.rank].to(comm.device).clone()
    yield
    options = {"algorithm": algorithm, "overflow": policy}
    norm = make(*(each.tensor for each in parameters))
    outcome = comm.all_reduce(placed.tensor, residual=added.tensor if residual else None, norm=norm, **options)
    plain = comm.all_reduce(unfused, **options)
    yield
    result, scale = placed.result(), outcome.scale.item()
    assert same_bits(added.result(), extra)
    expected = unfused.cpu().double() / plain.scale.item() + extra.double() * residual
    slack = torch.finfo(dtype).eps * values.double().abs().sum(0) * 2  # the ring's order depends on the row's width
    assert ((result.double() / scale - expected).abs() <= slack + torch.finfo(dtype).eps * expected.abs()).all()
    if norm is None:
        assert outcome.normed is None
        return (result,)
    truth = make(weight.float(), bias.float())(result.double() / scale)
    assert outcome.normed.is_contiguous() and outcome.normed.dtype == dtype
    torch.testing.assert_close(outcome.normed.cpu().double(), truth, rtol=torch.finfo(dtype).eps, atol=1e-5)
    return result, outcome.normed.cpu()


def gemmas_offset(comm, algorithm):
    """The norm gives this row back only if 1 and 2**-8 are added in fp32."""
    row = torch.tensor([[1.0, 1.0078125] * 64], dtype=BF16, device=comm.device)
    tensor, norm = row * (comm.rank == 0), wl.Norm.rms(torch.full_like(row[0], 2**-8), 0.0, offset=1.0)
    yield
    outcome = comm.all_reduce(tensor, norm=norm, algorithm=algorithm)
    yield
    assert torch.equal(outcome.normed, row)


def reduce_scatter(comm, shape, dtype=BF16, op="sum", layout="plain"):
    values = noise(comm.size, (comm.size, *shape), dtype)
    in_place = layout == "in place"
    source = Placed(comm, values[comm.rank], "peer" if in_place else layout)
    out = None if in_place else Placed(comm, torch.full(shape, math.nan, dtype=dtype), layout)
    yield
    comm.reduce_scatter(out.tensor if out else source.tensor[comm.rank], source.tensor, op)
    yield
    assert_reduced(out.result() if out else source.result()[comm.rank], values[:, comm.rank], op)
    assert in_place or same_bits(source.result(), values[comm.rank])


def all_gather(comm, shape, dtype=BF16, layout="plain"):
    values, in_place = noise(comm.size, shape, dtype), layout == "in place"
    out = Placed(comm, torch.zeros_like(values), "peer" if in_place else layout)
    source = (
        out.tensor[comm.rank].copy_(values[comm.rank]) if in_place else Placed(comm, values[comm.rank], layout).tensor
    )
    yield
    comm.all_gather(out.tensor, source)
    yield
    assert same_bits(out.result(), values)


def all_to_all(comm, most_rows, width, dtype=BF16, layout="plain", even=False):
    """The last rank sends nothing, and the first takes nothing from itself."""
    rows = torch.randint(most_rows + 1, (comm.size, comm.size), generator=torch.Generator().manual_seed(most_rows))
    rows[-1], rows[0, 0] = 0, 0
    rows = rows.fill_(most_rows) if even else rows
    values = noise(comm.size, (comm.size, most_rows, width), dtype)
    me, ranks = comm.rank, range(comm.size)
    sent = torch.cat([values[me, peer, : rows[me, peer]] for peer in ranks])
    expected = torch.cat([values[peer, me, : rows[peer, me]] for peer in ranks])
    source, out = Placed(comm, sent, layout), Placed(comm, torch.zeros_like(expected), layout)
    splits = () if even else (rows[:, me].tolist(), rows[me].tolist())
    yield
    comm.all_to_all(out.tensor, source.tensor, *splits)
    yield
    assert same_bits(out.result(), expected) and same_bits(source.result(), sent)


def broadcast(comm, shape, dtype=BF16, layout="plain"):
    values, root = noise(comm.size, shape, dtype), math.prod(shape) % comm.size
    placed = Placed(comm, values[comm.rank], layout)
    yield
    comm.broadcast(placed.tensor, root)
    comm.barrier()
    yield
    assert same_bits(placed.result(), values[root])


def sums(algorithm):
    """(case, options) for one algorithm. With a 1 MiB workspace, the large shapes go in several pieces."""
    shapes = itertools.cycle([(0,), (), (7,), (4096,), (33, 65), (3, 5, 1001), (256, 1024), (1_000_003,), (2, 600_000)])
    ops = ("sum",) if algorithm == "nvls" else ("sum", "avg", "max", "min")
    dtypes, cycled_ops = itertools.cycle(FLOATS + FLOATS[1:]), itertools.cycle(ops)
    for layout in (*LAYOUTS, "mixed") * 4:
        yield all_reduce, {"shape": next(shapes), "dtype": next(dtypes), "op": next(cycled_ops), "layout": layout}
    for layout in ("peer", "mixed"):
        yield all_reduce, {"shape": (1024, 1024), "layout": layout}
    for dtype in FLOATS:
        yield from ((special_values, {"dtype": dtype, "op": op}) for op in ops if op != "avg")
        yield from ((overflow, {"dtype": dtype, "policy": policy}) for policy in ("inf", "saturate"))
        if algorithm != "nvls":
            yield overflow, {"dtype": dtype, "policy": "scale", "residual": dtype == F16}
            yield overflow, {"dtype": dtype, "policy": "inf", "op": "avg"}
        yield no_overflow_on_the_way, {"dtype": dtype}


def fusions(algorithm):
    kinds = itertools.cycle(["rms", "layer", "gemma fp32", "none", "bare", "layer fp32", "rms"])
    shapes = itertools.cycle(
        [(1, 4096), (32, 1024), (2, 5, 77), (3, 20_000), (1500, 256), (9, 1), (0, 64), (300, 2050)]
    )
    dtypes = itertools.cycle(FLOATS)
    for at, layout in enumerate(("plain", "peer", "mixed", "misaligned", "padded rows") * 4):
        options = {"shape": next(shapes), "dtype": next(dtypes), "kind": next(kinds), "residual": at % 4 != 3}
        yield fused, {**options, "layout": layout}
    yield gemmas_offset, {}
    for dtype, kind in itertools.product(FLOATS, ("rms", "layer", "none")):
        options = {"dtype": dtype, "kind": kind}
        yield brought_back, {**options, "residual": True}
        yield brought_back, {**options, "residual": kind == "none", "layout": "mixed"}
        yield brought_back, {**options, "residual": True, "policy": "saturate", "layout": "peer"}
        if algorithm != "nvls":
            yield brought_back, {**options, "residual": True, "policy": "scale"}
            yield brought_back, {**options, "residual": True, "op": "max"}
    if algorithm != "nvls":
        yield fused, {"shape": (8, 512), "dtype": F16, "policy": "scale"}


def moves():
    shapes = itertools.cycle([(0,), (1,), (4096,), (33, 65), (3, 1001), (64, 2048), (200_003,)])
    dtypes = itertools.cycle([BF16, torch.int64, torch.uint8, F32, torch.int16])
    summed, ops = itertools.cycle(FLOATS), itertools.cycle(("sum", "avg", "max", "min", "sum"))
    rows = itertools.cycle([(1, 1), (5, 64), (300, 1024), (40, 77), (0, 8)])
    for layout in (*LAYOUTS, "mixed", "in place") * 3:
        shape, dtype = next(shapes), next(dtypes)
        yield reduce_scatter, {"shape": shape, "dtype": next(summed), "op": next(ops), "layout": layout}
        yield all_gather, {"shape": shape, "dtype": dtype, "layout": layout}
        if layout != "in place":
            yield broadcast, {"shape": shape, "dtype": dtype, "layout": layout}
            most_rows, width = next(rows)
            yield all_to_all, {"most_rows": most_rows, "width": width, "dtype": next(dtypes), "layout": layout}
    for layout in ("peer", "mixed"):
        yield all_to_all, {"most_rows": 100, "width": 1024, "layout": layout, "even": True}
        yield reduce_scatter, {"shape": (256, 1024), "layout": layout}
        yield all_gather, {"shape": (512, 1024), "layout": layout}
        yield broadcast, {"shape": (1024, 1024), "layout": layout}


def run_all(cases, run, **more):
    """`run(case, **options)` for each, naming the case that fails."""
    results = []
    for case, options in cases:
        try:
            results.append(run(case, **options, **more))
        except Exception as error:
            error.add_note(f"in {case.__name__}({options}, {more})")
            raise
    return results


# What the switch would do, with ordinary loads and stores. FAULT plants a wrong sum.
EMULATED_MULTIMEM = """
#include "comm/kernels/reducer.cuh"
INLINE Vector* copy_of(const Arguments& a, int rank, i64 offset) { return (Vector*)(a.workspaces[rank] + offset); }
INLINE Vector multimem_sum(const Arguments& a, i64 offset) {
  Floats total = Floats::from(load_relaxed(copy_of(a, WORLD - 1, offset)));
  for (int rank = WORLD - 2; rank >= FAULT; rank--) {
    const Floats term = Floats::from(load_relaxed(copy_of(a, rank, offset)));
    UNROLL for (int i = 0; i < ELEMENTS; i++) total.of[i] += term.of[i];
  }
  return total.rounded();
}
INLINE void multimem_store(const Arguments& a, i64 offset, Vector v) {
  for (int rank = 0; rank < WORLD; rank++) store_relaxed(copy_of(a, rank, offset), v);
}
"""

"""The attention operators' contract written out again, a sequence at a time and in fp64, and the checks against it."""

import contextlib
import math

import torch
import torch.nn.functional as F
from linear.oracle import stock_norm
from traps import PRODUCT_DEVICE, poisoned

import warploom as wl

DENSE_AXES, PACKED_AXES = ("batch", "head", "token", "column"), ("token", "head", "column")


def product(a, b):
    return (a.to(PRODUCT_DEVICE or a.device) @ b.to(PRODUCT_DEVICE or a.device)).to(a.device)


def rounded(x, dtype):
    return x.to(dtype).double()


def softmax_attention(dtype, q, k, v, seen, *, scale=None, softcap=None, sinks=None):
    """The result and log-sum-exp of [..., heads, length, dim], rounded wherever PyTorch would round to `dtype`.

    Its fused operator rounds the weights and the result. With softcap it has only eager code, which rounds each step.
    """
    used = seen.any(-2)[..., None]
    k, v = (torch.where(used, t.double(), 0).repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
    scores = product(rounded(q, dtype), k.mT) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = rounded(softcap * rounded(torch.tanh(rounded(scores, dtype) / softcap), dtype), dtype)
    scores = torch.where(seen, scores, -math.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double()[:, None])
    top = F.pad(scores, (0, 1), value=-math.inf).amax(-1, keepdim=True)
    out = product(rounded((scores - top).exp(), dtype), v) * (top - lse[..., None]).exp()
    return rounded(torch.where(seen.any(-1, keepdim=True), out, 0), dtype), lse


def visible(device, queries, keys, *, causal=False, window=None, key_range=None, length=None):
    """[batch or 1, 1, queries, keys]. `length` places the last query where some keys do not exist."""
    diagonal = (keys if length is None else length) - queries
    seen = torch.ones(queries, keys, dtype=torch.bool, device=device)
    seen = seen.tril(diagonal) if causal else seen
    seen = seen.triu(max(diagonal - window + 1, -queries)) if window else seen
    if key_range is None:
        return seen[None, None]
    key = torch.arange(keys, device=device)
    return (seen & (key_range[..., :1] <= key) & (key < key_range[..., 1:]))[:, None]


def turn(x, positions, rope):
    """RoPE as a product of complex numbers."""
    half, positions = rope.cos.shape[1], positions.long()
    factors = F.pad(torch.stack((rope.cos.double(), rope.sin.double()), -1), (0, 0, 0, 0, 0, 1), value=math.nan)
    cos, sin = factors[torch.where(positions < len(rope.cos), positions.clamp(min=-1), -1), None].unbind(-1)
    axis = -1 if rope.interleaved else -2
    real, imaginary = x[..., : 2 * half].double().unflatten(-1, (-1, 2) if rope.interleaved else (2, -1)).unbind(axis)
    turned = torch.stack((real * cos - imaginary * sin, real * sin + imaginary * cos), axis)
    return torch.cat((turned.flatten(-2), x[..., 2 * half :].double()), -1)


def assert_within(got, exact, allowed, axes, what="result"):
    """NaN and infinities must be exactly where `exact` has them."""
    assert got.shape == exact.shape
    same = (got == exact) | (got.isnan() & exact.isnan())
    error = torch.where(same, 0, (got.double() - exact).abs().nan_to_num(math.inf, math.inf))
    wrong = ~same & ~(error.isfinite() & (error <= allowed))
    if wrong.any():
        places = wrong.nonzero()
        worst = tuple(places[error[wrong].argmax()].tolist())
        spans = zip(axes, worst, places.amin(0).tolist(), places.amax(0).tolist(), strict=False)
        raise AssertionError(
            f"{what}: {len(places)} of {got.numel()} wrong, {int(got[wrong].isnan().sum())} of them NaN; the worst is "
            f"{got[worst]:.6g} for {exact[worst]:.6g} (allowed error {(allowed + 0 * exact)[worst]:.3g}) at "
            + ", ".join(f"{axis} {at} (wrong in {low}..{high})" for axis, at, low, high in spans)
        )


def largest(x):
    return F.pad(x.abs().nan_to_num(0, 0, 0).flatten(), (0, 1)).max()


def assert_accurate(got, stock, exact, axes):
    """The contract: at most twice PyTorch's own error, plus one rounding of the output."""
    allowed = 2 * largest(stock - exact) + torch.finfo(got.dtype).eps / 2 * largest(exact)
    assert_within(got, exact, torch.where((exact == 0).all(-1, keepdim=True), 0, allowed), axes)


def assert_rounded_once(got, exact, axes, what="result"):
    """Half a unit in the last place, and what fp32 loses on the way."""
    allowed = torch.finfo(got.dtype).eps / 2 * exact.abs() + 2**-20 * largest(exact)
    assert_within(got, exact, allowed, axes, what)


def bits(tensor):
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def assert_same_bits(got, expected, what="bits differ"):
    if not torch.equal(bits(got), bits(expected)):
        assert_within(got, expected.double(), 0, [f"axis {axis}:" for axis in range(got.dim())], what)
        raise AssertionError(f"{what}, in the sign of a zero or the payload of a NaN")


def storage(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def twin(tensor):
    """The same view of a copy of the whole storage."""
    return storage(tensor).clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@contextlib.contextmanager
def watched(*inputs, launches):
    """Into poisoned memory, with no fallback. The inputs must not change."""
    inputs = [t for t in inputs if isinstance(t, torch.Tensor)]
    copies, before = [t.clone() for t in inputs], wl.stats()
    with poisoned():
        yield
    assert wl.stats().fallbacks == before.fallbacks
    assert (wl.stats().launches > before.launches) == bool(launches)
    assert torch.stack([(bits(a) == bits(b)).all() for a, b in zip(inputs, copies, strict=True)]).all(), "changed input"


def check_attention(q, k, v, *, causal=False, window=None, key_range=None, return_lse=False, **scoring):
    """Checks the result, that a kernel made it, and that a rerun agrees."""
    mask = {"causal": causal, "window": window, "key_range": key_range}
    seen = visible(q.device, q.shape[2], k.shape[2], **mask)
    (exact, lse), (stock, stock_lse) = (
        softmax_attention(t, q, k, v, seen, **scoring) for t in (torch.float64, q.dtype)
    )
    torch.full_like(lse, math.nan, dtype=torch.float32)  # the allocator reuses this block
    with watched(q, k, v, key_range, *scoring.values(), launches=q.is_cuda and q.numel()):
        result = wl.attention(q, k, v, **mask, **scoring, return_lse=return_lse)
    again = wl.attention(q, k, v, **mask, **scoring, return_lse=return_lse)
    got = result[0] if return_lse else result
    assert got.dtype == q.dtype
    assert got.transpose(1, 2).is_contiguous()
    if return_lse:
        assert result[1].dtype == torch.float32
        assert result[1].is_contiguous()
        allowed = 2 * largest(stock_lse - lse) + 2**-16 * (1 + largest(lse))  # scores are sums of up to 256 in fp32
        assert_within(result[1], lse, allowed, DENSE_AXES, "lse")
        assert_same_bits(again[1], result[1], "a rerun's lse differs")
    assert_accurate(got, stock, exact, DENSE_AXES)
    assert_same_bits(again[0] if return_lse else again, got, "a rerun differs")
    return result


class Sequences:
    """A paged call's indices, read on the host."""

    def __init__(self, q, k_pages, page_table, kv_lengths, query_starts):
        tokens, (pages, size), table = len(q), k_pages.shape[:2], page_table.cpu().long()
        starts = list(range(tokens + 1)) if query_starts is None else query_starts.tolist()
        self.live = []  # (tokens, length, each key's slot or -1) of the sequences that have both
        positions, new_slots = torch.full((tokens,), -1), torch.full((tokens,), -1)
        for row, length, start, end in zip(table, kv_lengths.tolist(), starts, starts[1:], strict=False):
            if length > 0 and end > start:
                slots = row[:, None] * size + torch.arange(size)
                slots = torch.where((row >= 0)[:, None] & (row < pages)[:, None], slots, -1).flatten()[:length]
                self.live.append((slice(start, end), length, slots))
                own = positions[start:end] = torch.arange(length - (end - start), length)
                new_slots[start:end] = F.pad(slots, (0, 1), value=-1)[own.clamp(-1, len(slots))]
        self.positions = positions.to(q.device)
        self.appended = (new_slots >= 0).nonzero()[:, 0].to(q.device)
        self.places = new_slots[new_slots >= 0].to(q.device) // size, new_slots[new_slots >= 0].to(q.device) % size

    def gather(self, cache, missing=0.0):
        """Each live sequence's keys or values, as [kv_heads, keys, dim]."""
        slots = [slots for *_, slots in self.live]
        rows = F.pad(cache.flatten(0, 1), (0, 0, 0, 0, 0, 1), value=missing)  # for slot -1
        return rows[torch.cat(slots).to(cache.device)].transpose(0, 1).split(list(map(len, slots)), 1) if slots else ()


def prepared(x, norm, rope, positions):
    if norm is not None:
        kind = "layer" if norm._centre else "rms"
        x = stock_norm(x, kind, norm.weight, norm.bias, norm.eps, norm.offset, torch.float64)
    return x.double() if rope is None else turn(x, positions, rope)


def assert_same_pages(pages, expected):
    for name, got, right in zip(("k_pages", "v_pages"), pages, expected, strict=True):
        assert_same_bits(got, right, f"{name} differ")
        assert torch.equal(bits(storage(got)), bits(storage(right))), f"wrote outside {name}"


def check_paged(q, k_pages, v_pages, page_table, kv_lengths, *, query_starts=None, k=None, v=None, qk_norm=None,
                rope=None, window=None, qv=None, v_norm=None, constant_cache=False, **scoring):  # fmt: skip
    """Checks the result and the pages, that a kernel made them, and that a rerun agrees."""

    def call():
        options = {"query_starts": query_starts, "k": k, "v": v, "qk_norm": qk_norm, "rope": rope, "window": window}
        options |= {"qv": qv, "v_norm": v_norm, "constant_cache": constant_cache}
        return wl.paged_attention(q, k_pages, v_pages, page_table, kv_lengths, **options, **scoring)

    sequences, (q_norm, k_norm) = Sequences(q, k_pages, page_table, kv_lengths, query_starts), qk_norm or (None, None)
    expected = twin(k_pages), twin(v_pages)
    with watched(q, qv, k, v, page_table, kv_lengths, query_starts, launches=q.is_cuda and q.numel()):
        got = call()
    if k is not None:
        new = k[sequences.appended]
        if qk_norm or rope:
            new, exact = k_pages[sequences.places], prepared(k, k_norm, rope, sequences.positions)[sequences.appended]
            assert_rounded_once(new, exact, ("appended token", "head", "column"), "k_pages")
        values = v[sequences.appended]
        if v_norm:
            values, exact = v_pages[sequences.places], prepared(values, v_norm, None, None)
            assert_rounded_once(values, exact, ("appended token", "head", "column"), "v_pages")
        expected[0][sequences.places], expected[1][sequences.places] = new, values
    assert_same_pages((k_pages, v_pages), expected)

    queries = prepared(q, q_norm, rope, sequences.positions)
    if rope and rope.query_scale is not None:
        queries = queries * rope.query_scale[sequences.positions, None, None]
    queries = (queries if qv is None else torch.cat((queries, qv), -1)).transpose(0, 1)
    exact, stock = torch.zeros(2, *queries.shape[:2], v_pages.shape[3], dtype=torch.float64, device=q.device)
    cached = sequences.gather(expected[0], math.nan), sequences.gather(expected[1])
    for (own, length, _), keys, values in zip(sequences.live, *cached, strict=True):
        seen = visible(q.device, own.stop - own.start, keys.shape[1], causal=True, window=window, length=length)[0]
        keys = keys if qv is None else torch.cat((keys, values), -1)
        for out, dtype in ((exact, torch.float64), (stock, q.dtype)):
            out[:, own] = softmax_attention(dtype, queries[:, own], keys, values, seen, **scoring)[0]
    exact[:, sequences.positions >= page_table.shape[1] * k_pages.shape[1]] = math.nan
    assert got.dtype == q.dtype
    assert got.is_contiguous()
    assert_accurate(got, stock.transpose(0, 1), exact.transpose(0, 1), PACKED_AXES)
    assert_same_bits(call(), got, "a rerun differs")
    return got


def check_append(k, v, k_pages, v_pages, slots):
    expected, (pages, size) = (twin(k_pages), twin(v_pages)), k_pages.shape[:2]
    kept = (slots >= 0) & (slots < pages * size)
    for cache, new in zip(expected, (k, v), strict=True):
        cache[slots[kept] // size, slots[kept] % size] = new[kept]
    with watched(k, v, slots, launches=k.is_cuda and k.numel()):
        assert wl.append_kv(k, v, k_pages, v_pages, slots) is None
    assert_same_pages((k_pages, v_pages), expected)


def check_rope(rope, x, positions):
    with watched(x, positions, rope.cos, rope.sin, launches=x.is_cuda and x.numel()):
        got = rope(x, positions)
    assert got.dtype == x.dtype
    assert got.is_contiguous()
    assert_rounded_once(got, turn(x, positions, rope), [*(f"axis {n}:" for n in range(x.dim() - 2)), "head", "column"])
    return got

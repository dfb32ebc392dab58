"""wl.attention, wl.paged_attention, wl.append_kv and wl.Rope."""

import math

import attention_inputs
import torch
from attention_oracle import Sequences, softmax_attention, turn, visible
from fuzz_bounds import FUNCTION, STEP, UNDERFLOW, Ball, magnitude, normalised, summing
from fuzz_case import FLOAT, SPECIALS

import warploom as wl

HUGE = 8  # times a query or a key, so that the bound on a weight's error stays finite
PROMISES = "constant_tables", "constant_cache"
PREPARATIONS = "plain", "rope", "qk_norm", "qk_norm+rope"
DIMS = (32, 40, 64, 64, 72, 80, 96, 128, 128, 128, 136, 192, 256, 328, 512)


def attend(dtype, q, k, v, seen, scale, softcap, sinks):
    """The result and the log-sum-exp, of a ball q [..., heads, length, dim].

    If no score errs by more than e, no weight errs by more than a factor exp(2e). Each is then rounded to the dtype.
    """
    dim, keys, limits, ratio = q.value.shape[-1], k.shape[-2], torch.finfo(dtype), q.value.shape[-3] // k.shape[-3]
    k, v = (torch.where(seen.any(-2)[..., None], t.double(), 0) for t in (k, v))
    sizes = magnitude(v, dtype)
    both, lse = softmax_attention(
        torch.float64, q.value, k, torch.cat((v, sizes), -1), seen, scale=scale, softcap=softcap, sinks=sinks
    )
    slack = q.radius + summing(dim) * (magnitude(q.value, dtype) + q.radius)
    errors = slack @ magnitude(k, dtype).repeat_interleave(ratio, -3).mT * abs(dim**-0.5 if scale is None else scale)
    error = torch.where(seen, errors, 0).amax(-1) + FUNCTION * (8 + (softcap or 0))
    share = torch.expm1(2 * error)[..., None] + limits.eps / 2 + 2 * summing(keys)
    flushed = (seen.double() @ sizes).repeat_interleave(ratio, -3) * max(limits.tiny * limits.eps / 2, UNDERFLOW)
    radius = both[..., v.shape[-1] :] * share * (1 + limits.eps) + flushed + UNDERFLOW
    return Ball.of(both[..., : v.shape[-1]], radius), Ball.of(lse, error + summing(keys) + STEP * lse.abs())


def _heads(case):
    """The key heads, the query heads to each, and their size."""
    return case.size("kv_heads", 1, 3), case.option("ratio", 1, 1, 2, 3, 4, 7, 8), case.option("dim", *DIMS)


def _scoring(case, heads):
    scale = {"default": None, "positive": case.random.uniform(0.01, 0.3), "other": case.random.choice((0.0, -0.1))}
    return {
        "scale": case.note("scale", scale[case.option("scale", "default", "default", "positive", "other")]),
        "softcap": case.vary("softcap", 1.5, 50.0) if case.chance("softcap", 0.25) else None,
        "sinks": case.parameter("sinks", 2 * case.normal(heads), 0.3),
    }


def attention(case):
    (kv_heads, ratio, dim), batch = _heads(case), case.size("batch", 1, 2)
    if case.large:
        queries, keys = case.size("queries", 300, 500), case.size("keys", 200, 600)
        batch = case.note("batch", -(-20000 // (queries * kv_heads * ratio)))
    elif case.chance("decoding", 0.4):
        queries, keys = case.size("queries", 1, 6), case.size("keys", 30, 1500)
    else:
        queries, keys = case.size("queries", 12, 260 // ratio + 12), case.size("keys", 8, 400)
    causal, order = case.chance("causal", 0.6), case.option("order", None, (0, 2, 1, 3))
    window = case.note("window", case.random.randint(1, keys + 2)) if causal and case.chance("window", 0.4) else None
    ranges = None
    if case.chance("key_range", 0.35):
        ranges = attention_inputs.random_ranges("cpu", case.calls * batch, queries, keys, case.index_dtype("key_range"))
        ranges = case.place("key_range", ranges.unflatten(0, (case.calls, batch)))
    seen = visible(
        case.device,
        queries,
        keys,
        causal=causal,
        window=window,
        key_range=None if ranges is None else ranges.flatten(0, 1),
    )
    seen = seen.expand(case.calls * batch, 1, -1, -1).unflatten(0, (case.calls, batch))
    used = seen.any(-2)
    outside = ((used.cumsum(-1) == 0) | (used.flip(-1).cumsum(-1).flip(-1) == 0))[..., None]

    def cache(name, huge, width):
        values = case.values(name, (case.calls, batch, kv_heads, keys, width), huge=huge)
        return case.place(name, values.masked_fill(outside, case.random.choice(SPECIALS)), order=order)

    q = case.fresh("q", batch, kv_heads * ratio, queries, dim, huge=HUGE, order=order)
    k, v, scoring, with_lse = (
        cache("k", HUGE, dim),
        cache("v", None, case.option("value_dim", *DIMS) if case.chance("own value_dim", 0.2) else dim),
        _scoring(case, kv_heads * ratio),
        case.chance("lse", 0.3),
    )
    options = {"causal": causal, "window": window, "return_lse": with_lse, **scoring}
    results = case.run(
        "attention",
        lambda i: wl.attention(q[i], k[i], v[i], key_range=None if ranges is None else ranges[i], **options),
    )
    out, lse = attend(case.dtype, Ball.of(q), k, v, seen, **scoring)
    if with_lse:
        results, sums = zip(*results, strict=True)
        case.expect("lse", sums, lse, FLOAT)
    case.expect("result", results, out)


def _rope(case, positions, dim):
    pairs = case.note(
        "pairs", dim // 2 if case.chance("whole head", 0.6) else case.random.randint(2, max(2, dim // 2 - 1))
    )
    angles, dtype = case.normal(positions, pairs) * 4, case.option("tables dtype", case.dtype, FLOAT)
    tables = (case.shared("tables", table.to(dtype)) for table in (angles.cos(), angles.sin()))
    return wl.Rope(*tables, interleaved=case.chance("interleaved"))


def _prepared(x, norm, rope, positions):
    """Before it is rounded. A turn moves a column's error, at most whole, to itself and to its partner."""
    ball = Ball.of(x) if norm is None else normalised(x, norm)
    if rope is None:
        return ball
    ones, slack = torch.ones_like(rope.cos), ball.radius + STEP * ball.value.abs()
    partner = turn(slack, positions, wl.Rope(ones * 0, ones, interleaved=rope.interleaved)).abs()
    return Ball.of(turn(ball.value, positions, rope), slack + partner + UNDERFLOW)


def rope(case):
    tokens, heads = case.size("tokens", *(500, 1500) if case.large else (1, 40)), case.size("heads", 1, 9)
    dim, length = case.option("dim", 6, 34, *DIMS), case.size("length", 2, 300)
    x, table = case.fresh("x", tokens, heads, dim, specials=SPECIALS), _rope(case, length, dim)
    end = length + x.is_cuda  # a CPU refuses a position past the tables
    positions = torch.randint(-1, end, (case.calls, tokens), device=case.device, dtype=case.index_dtype("positions"))
    positions = case.place("positions", positions)
    case.expect("result", case.run("rope", lambda i: table(x[i], positions[i])), _prepared(x, None, table, positions))


def append_kv(case):
    tokens, (heads, _, dim) = case.size("tokens", *(1000, 3000) if case.large else (1, 50)), _heads(case)
    size = case.size("page_size", 1, 64)
    pages = case.note("pages", tokens // size + 2)
    new = [case.fresh(name, tokens, heads, dim, specials=SPECIALS) for name in "kv"]
    caches = [case.fresh(f"{name}_pages", pages, size, heads, dim, written=True) for name in "kv"]
    slots = torch.rand(case.calls, pages * size + 3, device=case.device).argsort()[:, :tokens] - 3
    kept = torch.where(slots >= 0, slots, pages * size)[..., None, None].expand_as(new[0])
    spare = [
        torch.cat((cache.flatten(1, 2), cache[:, 0, :1]), 1) for cache in caches
    ]  # the last slot takes the skipped
    slots = case.place("slots", slots.to(case.index_dtype("slots")))
    case.run("append_kv", lambda i: wl.append_kv(*(tensor[i] for tensor in (*new, *caches, slots))))
    for name, cache, before, rows in zip("kv", caches, spare, new, strict=True):
        case.expect(f"{name}_pages", cache.flatten(1, 2), before.scatter(1, kept, rows)[:, :-1])


def _page_size(case):
    return case.option("page_size", 1, 4, 8, 16, 16, 24, 64, 256)


def _pages(case, lengths, counts, window, **how):
    """Shuffled pages of one column, which is NaN wherever the call must not read, and their indices."""
    return attention_inputs.paged(
        "cpu", case.note("lengths", lengths), case.note("counts", counts), kv_heads=1, ratio=1, dim=1,
        window=case.note("window", window), page_size=_page_size(case), index=case.index_dtype("page_table"), **how,
    )  # fmt: skip


def _batch(case, ratio, append):
    longest, sequences = case.size("longest", *(2500, 5000) if case.large else (8, 500)), case.size("sequences", 2, 5)
    lengths = [
        longest,
        *(case.random.choice((0, 1, *[case.random.randint(1, longest)] * 4)) for _ in range(sequences - 1)),
    ]
    counts, padding = None, (0, 0)
    if case.chance("packed"):
        most = case.size("most tokens", 3, 320 // ratio)
        counts = [
            min(longest, most),
            *(min(length, case.random.choice((0, 1, 1, most // 2, most))) for length in lengths[1:]),
        ]
        padding = case.vary("padding", (0, 0), (0, 3), (2, 1))
    window = case.random.randint(1, longest) if case.chance("window", 0.3) else None
    return _pages(case, lengths, counts, window, append=append, padding=padding)


def _step(case):
    """One new token for each sequence, which may be its first, or at either side of the edge of a page or a tile."""
    choose, between = case.random.choice, case.random.randint
    longest = case.size("longest", *(2500, 5000) if case.large else (8, 700))
    crowd = case.vary("crowd", "one", "idle", "many", *["few"] * 5)
    sequences = 1 if crowd == "one" else between(33, 70) if crowd == "many" else between(2, 6)  # a warp has 32 lanes
    longest = min(longest, 100) if crowd == "many" else longest

    def length():
        grain = choose((_page_size(case), 64))
        edge = grain * between(1, max(1, longest // grain)) + between(-1, 1)
        return between(0, 1) if crowd == "idle" else choose((0, 1, 2, edge, edge, between(1, longest), longest))

    lengths = [length() for _ in range(sequences)]
    window = choose((1, 2, max(1, choose(lengths) + between(-1, 1)), *[between(1, longest)] * 2))
    return _pages(case, lengths, None, choose((None, window)), append=True)


def paged_attention(case):
    heads, append = _heads(case), case.chance("append", 0.6)
    drawn = _batch(case, heads[1], append)
    shares = {"qk_norm": 0.5, "rope": 0.6, "constant_tables": 0.5, "constant_cache": 0.3}
    features = [name for name, share in shares.items() if append and case.chance(name, share)]
    _check_paged(case, "paged_attention", heads, drawn, features)


def decode(case, prepare):
    """The engine's step, which has too many forms to leave to chance. prepare: one of PREPARATIONS."""
    features = [*prepare.split("+"), case.vary("promise", None, *PROMISES)]
    _check_paged(case, "paged_attention, decode", _heads(case), _step(case), features)


def _check_paged(case, operator, heads, drawn, features):
    """Makes the calls, and judges their results and all that the pages then hold."""
    (kv_heads, ratio, dim), append = heads, "k" in drawn
    tokens, unused, window = (
        len(drawn["q"]),
        drawn["k_pages"].isnan().to(case.device, non_blocking=True),
        drawn.get("window"),
    )
    indices = {
        name: case.shared(name, drawn[name]) for name in ("page_table", "kv_lengths", "query_starts") if name in drawn
    }
    given = {"q": case.fresh("q", tokens, kv_heads * ratio, dim, huge=HUGE)}
    for name, huge in ("k", HUGE), ("v", None):
        values = case.values(f"{name}_pages", (case.calls, *unused.shape[:2], kv_heads, dim), huge=huge)
        given[f"{name}_pages"] = case.place(f"{name}_pages", values.masked_fill(unused, math.nan), written=append)
        if append:
            given[name] = case.fresh(name, tokens, kv_heads, dim, huge=huge)
    norms = (case.norm("q_norm", dim), case.norm("k_norm", dim)) if "qk_norm" in features else None
    table = _rope(case, max(2, int(drawn["kv_lengths"].max())), dim) if "rope" in features else None
    scoring, before = _scoring(case, kv_heads * ratio), {name: given[f"{name}_pages"].clone() for name in "kv"}
    options = {"qk_norm": norms, "rope": table, "window": window, **indices, **scoring}
    options |= {promise: promise in features for promise in PROMISES}
    results = case.run(operator, lambda i: wl.paged_attention(**{name: t[i] for name, t in given.items()}, **options))

    batch = Sequences(
        given["q"][0], drawn["k_pages"], drawn["page_table"], drawn["kv_lengths"], drawn.get("query_starts")
    )
    q_norm, k_norm = norms or (None, None)
    if append:
        for name, new in ("k", _prepared(given["k"], k_norm, table, batch.positions)), ("v", Ball.of(given["v"])):
            pages = Ball.of(before[name])
            for whole, part in (pages.value, new.value), (pages.radius, new.radius):
                whole[:, *batch.places] = part[:, batch.appended]
            case.expect(f"{name}_pages", given[f"{name}_pages"], pages)
    q = _prepared(given["q"], q_norm, table, batch.positions).rounded(case.dtype).map(lambda part: part.transpose(1, 2))
    caches = (batch.gather(given[f"{name}_pages"].movedim(0, 2).flatten(2, 3)) for name in "kv")
    out = Ball.of(torch.zeros_like(q.value))
    for (own, length, _), *cached in zip(batch.live, *caches, strict=True):
        k, v = (part.unflatten(0, (case.calls, kv_heads)) for part in cached)
        seen = visible(case.device, own.stop - own.start, k.shape[2], causal=True, window=window, length=length)
        part, _ = attend(case.dtype, q[:, :, own], k, v, seen, **scoring)
        out.value[:, :, own], out.radius[:, :, own] = part.value, part.radius
    case.expect("result", results, out.map(lambda part: part.transpose(1, 2)))

"""The backend on small functions: what must fuse, and the near misses that must not."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from model_zoo import assert_accurate, calls, work
from torch.nn.functional import linear
from torch.utils._pytree import tree_map

import warploom as wl
from warploom.runtime.plan import dry_run
from warploom.runtime.target import H100

K, N = 64, 48
SHAPES = dict(x=(2, 5, K), w=(N, K), v=(N, K), t=(K, N), s=(K, K), b=(N,), c=(N,), g=(K,), e=(K,), r=(2, 5, N))
SHAPES |= dict(p=(2, 1, N), m=(2, 5, 1), odd=(N - 3, K), flat=(10, N))


def arguments(function, dtype=torch.bfloat16, device="cpu"):
    """One random tensor for each of the function's parameters, shaped by its name."""
    names = inspect.signature(function).parameters
    scales = {name: K**-0.5 if name in ("w", "v", "t", "s", "odd") else 1 for name in names}
    return [
        (torch.randn(SHAPES[name]) * scale + 0.3 * (name == "x")).to(device, dtype) for name, scale in scales.items()
    ]


def check(function, inputs, **options):
    found, stock = torch.compile(function, backend="warploom", fullgraph=True, **options)(*inputs), function(*inputs)
    exact = function(*[item.float().cpu() for item in inputs])  # on a GPU, wl.linear in fp32 would count as a fallback
    assert_accurate(found, stock, tree_map(lambda tensor: tensor.to(inputs[0].device), exact))
    return found, stock


def rms(x, eps=1e-2, axis=-1):
    h = x.float()
    return h * torch.rsqrt(h.pow(2).mean(axis, keepdim=True) + eps)


def by_hand(x, g, e, **options):
    h = x.float()
    return ((h - h.mean(-1, keepdim=True)) / torch.sqrt(h.var(-1, keepdim=True, **options) + 0.1) * g + e).to(x.dtype)


def gelu_new(h, cubic=0.044715):
    return 0.5 * h * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (h + cubic * torch.pow(h, 3.0))))


def halves(h, combine):
    return combine(*h.chunk(2, -1))


def twice(h, use):
    return use(h), h


def heads(*blocks):
    return sum(block.unflatten(-1, (-1, 8)).transpose(1, 2).sin().sum(1) * (i + 1) for i, block in enumerate(blocks))


def own(x, w, r, b):
    return wl.linear(x, w, epilogue=lambda h, r, b: F.gelu(h) * torch.sigmoid(r) + b, operands=(r, b))


# Nothing is left for Inductor in these.
WHOLE = {
    "plain": (lambda x, w: linear(x, w), "linear"),
    "transposed": (lambda x, t, b: torch.addmm(b, x.flatten(0, 1), t), "linear+bias"),
    "late bias": (lambda x, t, b: x @ t + b, "linear+bias"),
    "addmm": (lambda x, t, flat: torch.addmm(flat, x.flatten(0, 1), t, beta=2, alpha=3), "linear+scale+program"),
    "one row": (lambda x, w, b: linear(x[0, 0], w, b), "linear+bias"),
    "batched": (lambda x, w, b: x.transpose(0, 1) @ w.T + b, "linear+bias"),
    "relu": (lambda x, w, b: linear(x, w, b).relu(), "linear+bias+relu"),
    "silu": (lambda x, w: F.silu(linear(x, w)), "linear+silu"),
    "gelu": (lambda x, w: F.gelu(linear(x, w)), "linear+gelu"),
    "gelu_tanh": (lambda x, w: F.gelu(linear(x, w), approximate="tanh"), "linear+gelu_tanh"),
    "gelu_new": (lambda x, w: gelu_new(linear(x, w)), "linear+gelu_tanh"),
    "almost gelu": (lambda x, w: gelu_new(linear(x, w), 0.045), "linear+program"),
    "quick gelu": (lambda x, w: (h := linear(x, w)) * torch.sigmoid(1.702 * h), "linear+program"),
    "clipped gelu": (lambda x, w: F.gelu(linear(x, w)).clamp(-10, 1), "linear+gelu+program"),
    "gate": (lambda x, w, v, b: linear(x, v, b) * F.silu(linear(x, w)), "linear2+bias+silu+gate"),
    "chunks": (lambda x, w, b: halves(linear(x, w, b), lambda a, b: F.silu(a) * b), "linear+bias+silu+gate"),
    "swapped chunks": (lambda x, w, b: halves(linear(x, w, b), lambda a, b: a * F.gelu(b)), "linear2+bias+gelu+gate"),
    "slices": (lambda x, w: (h := linear(x, w))[..., :24].relu() * h[..., 24:], "linear+relu+gate"),
    "layer scale": (lambda x, w, b, c, r: r + linear(x, w, b) * c, "linear+bias+scale+residual"),
    "factor": (lambda x, w, r: linear(x, w) * 0.25 + r, "linear+scale+residual"),
    "alpha": (lambda x, w, r: torch.add(linear(x, w), r, alpha=2), "linear+program"),
    "broadcasts": (lambda x, w, p, m, r: (linear(x, w) + p) * m - r, "linear+residual+program"),
    "where": (lambda x, w: F.leaky_relu(h := linear(x, w)).masked_fill(h > 1e3, 2), "linear+program"),
    "fp32 result": (lambda x, w: linear(x, w).float(), "linear"),
    "llama norm": (lambda x, w, g: linear(g * rms(x).to(x.dtype), w), "rms+linear"),
    "gemma norm": (lambda x, w, g: linear((rms(x) * (1.0 + g.float())).to(x.dtype), w), "rms1+linear"),
    "rms_norm": (lambda x, w, g: linear(F.rms_norm(x, (K,), g, 0.1), w), "rms+linear"),
    "layer_norm": (lambda x, w, g, e: linear(F.layer_norm(x, (K,), g, e, 0.1), w), "layer+linear"),
    "bare layer_norm": (lambda x, w: linear(F.layer_norm(x, (K,)), w), "layer+linear"),
    "layer norm by hand": (lambda x, w, g, e: linear(by_hand(x, g, e, correction=0), w), "layer+linear"),
    "own epilogue": (own, "linear+program"),
}
PARTLY = {
    "siblings": (lambda x, w, v, b: heads(linear(x, w), linear(x, v, b)), ["linear2+bias"]),
    "nine siblings": (lambda x, s: heads(*[linear(x, s[i : i + 8]) for i in range(9)]), ["linear8", "linear"]),
    "siblings returned": (lambda x, w, v: (linear(x, w), linear(x, v)), ["linear", "linear"]),
    "siblings flattened": (lambda x, w, v: linear(x, w).view(-1).cumsum(0) + linear(x, v).view(-1), ["linear"] * 2),
    "unaligned sibling": (lambda x, w, odd: linear(x, w).sum(-1) + linear(x, odd).sum(-1), ["linear", "linear"]),
    "dependent sibling": (lambda x, w, v: linear(x, v, linear(x, w).mean((0, 1))).sum(0), ["linear", "linear+bias"]),
    "lora": (lambda x, w, s, v: linear(x, w) + linear(linear(x, s), v) * 0.5, ["linear2", "linear+scale+residual"]),
    "shared result": (lambda x, w: twice(linear(x, w), F.gelu), ["linear"]),
    "not a gate": (lambda x, w: halves(linear(x, w), lambda a, b: a.sin() * b), ["linear"]),
    "row halves": (lambda x, w: (h := linear(x, w))[:1].relu() * h[1:], ["linear"]),
    "softmax": (lambda x, w: linear(x, w).softmax(-1), ["linear"]),
    "grows": (lambda x, w, r: linear(x[:1], w) + r, ["linear"]),
    "transposed residual": (lambda x, w, r: r.mT.contiguous().mT + linear(x, w), ["linear"]),
    "norm over rows": (lambda x, w: linear(rms(x, axis=1).to(x.dtype), w), ["linear"]),
    "norm over two axes": (lambda x, w: linear(F.layer_norm(x, (5, K)), w), ["linear"]),
    "unbiased variance": (lambda x, w, g, e: linear(by_hand(x, g, e), w), ["linear"]),
    "another's statistics": (lambda x, w: linear(x * (x.sin().pow(2).mean(-1, True) + 1).rsqrt(), w), ["linear"]),
    "eps outside the root": (lambda x, w: linear(x / (x.pow(2).mean(-1, True).sqrt() + 0.5), w), ["linear"]),
    "rms with a bias": (lambda x, w, g, e: linear((rms(x) * g + e).to(x.dtype), w), ["linear"]),
    "rounded offset": (lambda x, w, g: linear(rms(x).to(x.dtype) * (1 + g), w), ["rms+linear"]),
    "shared norm": (lambda x, w: twice(F.layer_norm(x, (K,)), lambda h: linear(h, w)), ["linear"]),
    "norm as residual": (lambda x, s: (h := F.layer_norm(x, (K,))) + linear(h, s), ["linear+residual"]),
    "post-norm": (lambda x, s, g, e: F.layer_norm(linear(x, s) + x, (K,), g, e), ["linear+residual", "norm"]),
}


@pytest.mark.parametrize("name", WHOLE)
def test_becomes_one_call(graphs, name):
    function, expected = WHOLE[name]
    found, stock = check(function, arguments(function))
    assert calls(graphs[0]) == [expected]
    assert work(graphs[0]) == ["linear"]
    assert found.stride() == stock.stride()


@pytest.mark.parametrize("name", PARTLY)
def test_fuses_no_more_than_is_right(graphs, name):
    function, expected = PARTLY[name]
    found, stock = check(function, arguments(function))
    assert calls(graphs[0]) == expected
    for ours, theirs in zip(found, stock, strict=True):
        assert ours.stride() == theirs.stride()


@pytest.mark.parametrize("name", ["broadcasts", "gate", "gemma norm", "own epilogue"])
def test_every_size_dynamic(graphs, name):
    function, expected = WHOLE[name]
    check(function, arguments(function), dynamic=True)
    assert calls(graphs[0]) == [expected]


def test_gemmas_offset_is_added_in_fp32(graphs):
    function = WHOLE["gemma norm"][0]
    x, _, g = arguments(function)
    found = torch.compile(function, backend="warploom")(x, torch.eye(K).bfloat16(), g.fill_(2**-8))
    assert torch.equal(found, (rms(x) * (1 + 2**-8)).bfloat16())
    assert not torch.equal(found, rms(x).bfloat16())


def test_a_huge_activation_does_not_overflow_the_norm(graphs):
    function = WHOLE["llama norm"][0]
    inputs = arguments(function, torch.float16)
    inputs[0][0, 0, 3] = 26000
    check(function, inputs)
    assert calls(graphs[0]) == ["rms+linear"]


def test_fp32_and_disabled_operators_are_left(graphs):
    function = WHOLE["layer_norm"][0]
    torch.compile(function, backend="warploom")(*arguments(function, torch.float32))
    for name in "linear", "norm":
        torch.compiler.reset()
        wl.configure(disable=[name])
        check(function, arguments(function))
    assert [calls(graph) for graph in graphs] == [["mm"], ["mm"], ["linear"]]


def test_autocast(graphs):
    def function(x, w, b, r):
        with torch.autocast("cpu", torch.bfloat16, enabled=x.dtype is torch.float32):
            return r + F.gelu(linear(F.layer_norm(x, (K,)), w, b))

    inputs = arguments(function, torch.float32)
    found = torch.compile(function, backend="warploom")(*inputs)
    assert_accurate(found, function(*inputs), function(*[item.double() for item in inputs]))
    assert calls(graphs[0]) == ["linear+bias+gelu+residual"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inputs_that_are_written(lowered, device):
    def step(x, w, v, r):
        before = linear(x, w) + r
        r[:, 1:3] = linear(x, v)[:, :2]
        x.mul_(2)
        w.add_(1)
        return before + linear(x, w)

    inputs = arguments(step, device=device)
    sides = [[item.to(dtype, copy=True) for item in inputs] for dtype in (torch.bfloat16,) * 2 + (torch.float32,)]
    functions = torch.compile(step, backend="warploom"), step, step
    assert_accurate(*[(function(*side), side) for function, side in zip(functions, sides, strict=True)])
    assert calls(lowered[0]) == ["linear+residual", "linear", "linear+residual"]


def test_gradients_are_true(graphs):
    def function(x, w, v, g, b, r):
        h = F.rms_norm(x, (K,), g, 1e-2)
        return F.silu(linear(h, w, b)) * linear(h, v) + r

    def gradients(function, dtype):
        leaves = [item.to(dtype, copy=True).requires_grad_() for item in inputs]
        result = function(*leaves)
        return result, torch.autograd.grad(result.sum(), leaves)

    inputs = arguments(function)
    with torch.enable_grad():
        found = gradients(torch.compile(function, backend="warploom"), torch.bfloat16)
        assert_accurate(found, gradients(function, torch.bfloat16), gradients(function, torch.float32))
    assert calls(graphs[0]) == ["linear+bias", "linear"]


def test_mode_and_options_reach_inductor(monkeypatch, graphs):
    from torch._inductor import compile_fx, config

    seen, inner = [], compile_fx.compile_fx_inner

    def record(*args, **kwargs):
        seen.append((config.triton.cudagraphs, config.epilogue_fusion))
        return inner(*args, **kwargs)

    monkeypatch.setattr(compile_fx, "compile_fx_inner", record)
    function = WHOLE["plain"][0]
    check(function, arguments(function), mode="reduce-overhead")
    check(function, arguments(function), options={"epilogue_fusion": False})
    assert seen == [(True, True), (False, False)]
    for options, message in ({"mode": "fastest"}, "fastest"), ({"options": {"no_such": 1}}, "no_such"):
        with pytest.raises(RuntimeError, match=message):
            check(function, arguments(function), **options)


def test_caches_never_mix_inductors_graphs_with_ours():
    function = WHOLE["plain"][0]
    inputs, ran = arguments(function), []
    for backend in "inductor", "warploom", "inductor", "warploom":
        torch.compiler.reset()
        fast = torch.compile(function, backend=backend)
        fast(*inputs)
        with dry_run(H100, every_size=False) as kernels:
            fast(*inputs)
        ran.append(bool(kernels))
    assert ran == [False, True, False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["transposed", "swapped chunks", "broadcasts", "rms_norm", "own epilogue", "siblings"])
def test_on_the_gpu(lowered, name):
    function, expected = (WHOLE | PARTLY)[name]
    before = wl.stats()
    check(function, arguments(function, device="cuda"))
    assert calls(lowered[0]) == (expected if name in PARTLY else [expected])
    assert wl.stats().launches > before.launches
    assert wl.stats().fallbacks == before.fallbacks

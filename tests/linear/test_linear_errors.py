"""Bad input is refused before any launch, by name and cause; and a gradient is either true or an error."""

import contextlib
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import warploom as wl
from warploom.ops import fallback
from warploom.ops.linear.api import MAX_BLOCKS, MAX_OPERANDS
from warploom.runtime.checks import MAX_EXTENT

BF, HALF, FP32 = torch.bfloat16, torch.float16, torch.float32
M, N, K = 4, 16, 8


@pytest.fixture
def t(device):
    def tensor(*shape, dtype=BF, device=device):
        return torch.randn(shape, device=device).to(dtype)

    return tensor


@contextlib.contextmanager
def refused(error, message):
    before = wl.stats()
    with pytest.raises(error, match=message):
        yield
    assert wl.stats() == before


def closing_over(tensor):
    return {"epilogue": lambda h: h + tensor}


def reading(*operands):
    return {"epilogue": lambda h, *others: sum(others, h), "operands": operands}


WRONG_VALUES = {
    "x must have at least one dimension": lambda t: {"x": t()},
    r"weight has shape \[16, 9\], but must be \[N, 8\] to match x$": lambda t: {"weight": t(N, 9)},
    r"weight has shape \[8, 16\].* as weight.T": lambda t: {"weight": t(K, N)},
    r"weight has shape \[8\]": lambda t: {"weight": t(K)},
    r"weight has shape \[2, 8, 8\]": lambda t: {"weight": t(2, K, K)},
    r"weight\[1\] has shape \[16, 7\]": lambda t: {"weight": (t(N, K), t(N, 7))},
    "weight has 0 blocks": lambda t: {"weight": ()},
    "weight has 9 blocks, but must have 1 to 8": lambda t: {"weight": [t(N, K)] * (MAX_BLOCKS + 1)},
    "gated=True needs an even number of weight rows, not 15": lambda t: {"weight": t(15, K), "gated": True},
    r"bias has shape \[15\], but must be \[16\]": lambda t: {"bias": t(15)},
    r"bias has shape \[1, 16\]": lambda t: {"bias": t(1, N)},
    r"bias has shape \[8\], but must be \[16\]": lambda t: {"bias": t(8), "gated": True},
    "bias has 2 blocks, but weight has 1": lambda t: {"bias": (t(8), t(8))},
    r"bias\[1\] has shape \[16\], but must be \[3\]": lambda t: {"weight": (t(N, K), t(3, K)), "bias": (None, t(N))},
    r"norm's weight has shape \[16\], but must be \[8\]": lambda t: {"norm": wl.Norm.rms(t(N), 1e-5)},
    r"norm's bias has shape \[1, 8\]": lambda t: {"norm": wl.Norm.layer(None, t(1, K), 1e-5)},
    "activation is 'swish', but must be one of None, relu": lambda t: {"activation": "swish"},
    "activation is <function relu": lambda t: {"activation": F.relu},
    r"activation is \['relu'\]": lambda t: {"activation": ["relu"]},
    r"scale has shape \[4, 1\], but must be \[16\]": lambda t: {"scale": t(M, 1)},
    r"scale has shape \[16\], but must be \[8\]": lambda t: {"scale": t(N), "gated": True},
    r"residual has shape \[4, 8\], which does not broadcast to the result's \[4, 16\]": lambda t: {"residual": t(M, K)},
    r"residual has shape \[1, 4, 16\]": lambda t: {"residual": t(1, M, N)},
    "operands were given without an epilogue": lambda t: {"operands": (t(N),)},
    r"operands\[0\] has shape \[4\]": lambda t: reading(t(M)),
    r"operands\[2\] has shape \[3\]": lambda t: reading(t(N), 2.0, t(3)),
    r"epilogue closes over has shape \[3\]": lambda t: closing_over(t(3)),
    "epilogue reads 9 operands, above the limit of 8": lambda t: reading(*(t(N) for _ in range(MAX_OPERANDS + 1))),
    "epilogue uses `softmax`": lambda t: {"epilogue": partial(torch.softmax, dim=-1)},
    r"out has shape \[64\], but must be \[4, 16\]": lambda t: {"out": t(M * N)},
    r"out has shape \[0\]": lambda t: {"out": t(0)},
    "out has elements that share memory": lambda t: {"out": t(N).expand(M, N)},
    r"out has elements that share memory \(strides \[8, 1\]": lambda t: {"out": t(40).unfold(0, N, 8)},
    "weight is on meta, but x is on": lambda t: {"weight": t(N, K, device="meta")},
    "bias is on meta": lambda t: {"bias": t(N, device="meta")},
    "norm's weight is on meta": lambda t: {"norm": wl.Norm.rms(t(K, device="meta"), 1e-5)},
    "scale is on meta": lambda t: {"scale": t(N, device="meta")},
    "residual is on meta": lambda t: {"residual": t(N, device="meta")},
    r"operands\[0\] is on meta": lambda t: reading(t(N, device="meta")),
    "out is on meta": lambda t: {"out": t(M, N, device="meta")},
}
WRONG_TYPES = {
    "x must be a tensor, not NoneType": lambda t: {"x": None},
    "x must be a tensor, not ndarray": lambda t: {"x": torch.ones(M, K).numpy()},
    "x has dtype torch.int64": lambda t: {"x": t(M, K).long()},
    "x has dtype torch.complex64": lambda t: {"x": t(M, K, dtype=torch.complex64)},
    "x must be a dense tensor, not nested": lambda t: {
        "x": torch.nested.as_nested_tensor(t(2, M, K), layout=torch.jagged)
    },
    "weight must be a tensor, not NoneType": lambda t: {"weight": None},
    "weight must be a tensor, not Linear": lambda t: {"weight": torch.nn.Linear(K, N)},
    r"weight\[1\] must be a tensor": lambda t: {"weight": (t(N, K), None)},
    "weight must be a dense tensor, not torch.sparse_coo": lambda t: {"weight": t(N, K).to_sparse()},
    "weight has dtype torch.float16, but must be torch.bfloat16": lambda t: {"weight": t(N, K, dtype=HALF)},
    "bias must be a tensor, not bool": lambda t: {"bias": False},
    "bias has dtype torch.float16, but must be torch.bfloat16 or torch.float32": lambda t: {"bias": t(N, dtype=HALF)},
    r"bias\[1\] has dtype torch.float32": lambda t: {"weight": (t(N, K),) * 2, "bias": (t(N), t(N, dtype=FP32))},
    "norm must come from wl.Norm.* LayerNorm": lambda t: {"norm": torch.nn.LayerNorm(K)},
    "norm's weight must be a tensor, not int": lambda t: {"norm": wl.Norm.rms(K, 1e-5)},
    "norm's bias has dtype torch.float16": lambda t: {"norm": wl.Norm.layer(t(K), t(K, dtype=HALF), 1e-5)},
    "gated must be True or False, not str": lambda t: {"gated": "false"},
    "gated must be True or False, not Tensor": lambda t: {"gated": t(M, N)},
    "constant_weight must be True or False, not str": lambda t: {"constant_weight": "no"},
    "scale must be a number, not str": lambda t: {"scale": "2"},
    "scale must be a number, not complex": lambda t: {"scale": 1j},
    "scale has dtype torch.int32": lambda t: {"scale": t(N).int()},
    "residual must be a tensor, not float": lambda t: {"residual": 1.0},
    "residual has dtype torch.bool": lambda t: {"residual": t(N) > 0},
    "epilogue must be a function, not a str": lambda t: {"epilogue": "relu"},
    "operands must be a tuple, not a Tensor": lambda t: {"epilogue": torch.mul, "operands": t(1, N)},
    r"operands\[1\] must be a tensor, not NoneType": lambda t: reading(1, None),
    r"operands\[0\] has dtype torch.complex64": lambda t: reading(t(N, dtype=torch.complex64)),
    "out must be a tensor, not list": lambda t: {"out": []},
    "out has dtype torch.int32": lambda t: {"out": t(M, N).int()},
    "out has dtype torch.bfloat16, but must be torch.float32": lambda t: {"out": t(M, N), "out_dtype": FP32},
    "out_dtype is torch.float64": lambda t: {"out_dtype": torch.float64},
    "out_dtype is 'float32'": lambda t: {"out_dtype": "float32"},
}


@pytest.mark.parametrize("message", WRONG_VALUES | WRONG_TYPES)
def test_a_bad_argument_is_named(t, message):
    good, bad = {"x": t(M, K), "weight": t(N, K)}, (WRONG_VALUES | WRONG_TYPES)[message](t)
    wl.linear(**good)  # so that a remembered plan is in play
    for mode in torch.enable_grad, torch.inference_mode:
        with mode(), refused(TypeError if message in WRONG_TYPES else ValueError, message):
            wl.linear(**good | bad)


BAD_NORMS = {
    "eps must be a number, not NoneType": (TypeError, lambda t: wl.Norm.rms(t(K), None)),
    "eps must be a number, not Tensor": (TypeError, lambda t: wl.Norm.layer(t(K), 1e-5, t(K))),
    "offset must be a number, not str": (TypeError, lambda t: wl.Norm.rms(t(K), 1e-5, offset="1")),
    "eps must not be negative or NaN, but is -1": (ValueError, lambda t: wl.Norm.rms(t(K), -1)),
    "eps must not be negative or NaN, but is nan": (ValueError, lambda t: wl.Norm.rms(t(K), math.nan)),
    "x must be a tensor, not NoneType": (TypeError, lambda t: wl.Norm.rms(t(K), 0)(None)),
    "x must be a tensor, not list": (TypeError, lambda t: wl.Norm.rms(t(K), 0)([1.0] * K)),
    "x has dtype torch.int32": (TypeError, lambda t: wl.Norm.rms(None, 0)(t(K).int())),
    "x must have at least one dimension": (ValueError, lambda t: wl.Norm.rms(None, 0)(t())),
    r"weight has shape \[8\], but must be \[4\]": (ValueError, lambda t: wl.Norm.rms(t(K), 0)(t(K, M))),
    "weight has dtype torch.bfloat16": (TypeError, lambda t: wl.Norm.rms(t(K), 0)(t(K, dtype=HALF))),
    "bias is on meta": (ValueError, lambda t: wl.Norm.layer(None, t(K, device="meta"), 0)(t(K))),
}


@pytest.mark.parametrize("message", BAD_NORMS)
def test_a_bad_norm_is_named(t, message):
    error, call = BAD_NORMS[message]
    with refused(error, message):
        call(t)


def test_sizes_above_the_limit_are_refused_before_any_work(t):
    def huge(*shape):
        return t().expand(shape)

    big, norm = MAX_EXTENT + 1, wl.Norm.rms(None, 1e-5)
    # Each result is far too large to allocate, so work that began would fail with another error.
    for message, call in [
        (f"x has {2**40} rows", lambda: wl.linear(huge(2**20, 2**20, K), huge(2**20, K))),
        (f"x has {big} columns", lambda: wl.linear(huge(2**20, big), huge(2**20, big))),
        (f"weight has {2**31} rows", lambda: wl.linear(huge(2**20, 2**20), (huge(2**30, 2**20),) * 2)),
        (f"x has {big} rows", lambda: norm(huge(big, 2**20))),
        (f"x has {big} columns", lambda: norm(huge(2**20, big))),
    ]:
        with refused(ValueError, f"{message}, above the limit of {MAX_EXTENT}"):
            call()


def test_the_most_blocks_and_operands_are_accepted(t):
    x, blocks, operands = t(M, K), [t(2, K) for _ in range(MAX_BLOCKS)], [t(N) for _ in range(MAX_OPERANDS)]
    expected = sum((operand.float() for operand in operands), x.float() @ torch.cat(blocks).float().T)
    torch.testing.assert_close(wl.linear(x, blocks, **reading(*operands)), expected.to(BF))


SHARING = {
    "x": lambda square: {"x": square},
    "weight": lambda square: {"weight": square},
    r"weight\[1\]": lambda square: {"weight": (square[:8].clone(), square[8:])},
    "bias": lambda square: {"bias": square[-1]},
    "scale": lambda square: {"scale": square[-1, -1]},
    "norm's weight": lambda square: {"norm": wl.Norm.rms(square[0], 1e-5)},
    "norm's bias": lambda square: {"norm": wl.Norm.layer(None, square[:, 3], 1e-5)},
    "residual": lambda square: {"residual": square.T},
    "residual; it may": lambda square: {"residual": square[0]},
    "residual; it may share": lambda square: {"residual": square.view(HALF)},
    "x; it": lambda square: {"x": square, "residual": square},
    r"operands\[1\]": lambda square: reading(2, square),
    "a tensor that epilogue closes over": closing_over,
}


@pytest.mark.parametrize("name", SHARING)
def test_out_may_not_overlap_an_input(t, name):
    square = t(N, N)
    given, kept = {"x": t(N, N), "weight": t(N, N)} | SHARING[name](square), square.clone()
    wl.linear(**given, out=t(N, N))  # the same call but for the address
    with refused(ValueError, f"out overlaps {name}"):
        wl.linear(**given, out=square)
    assert torch.equal(square, kept)


def test_one_shared_element_is_an_overlap_and_touching_is_not(t):
    storage, weight = t(2 * M * N), t(N, N)
    x = storage[: M * N].view(M, N)
    with refused(ValueError, "out overlaps x"):
        wl.linear(x, weight, out=storage[M * N - 1 : -1].view(M, N))
    assert torch.equal(wl.linear(x, weight, out=storage[M * N :].view(M, N)), wl.linear(x, weight))


def test_the_result_never_aliases_an_operand(t):
    operand = t(M, N, dtype=FP32)
    got = wl.linear(t(M, K), t(N, K), epilogue=lambda h, a: a, operands=(operand,), out_dtype=FP32)
    assert torch.equal(got, operand)
    assert got.data_ptr() != operand.data_ptr()


def test_an_epilogue_may_close_over_a_host_scalar_or_return_a_constant(t):
    x, weight, two = t(M, K), t(N, K), torch.tensor(2.0)
    assert torch.equal(wl.linear(x, weight, epilogue=lambda h: h * two), 2 * wl.linear(x, weight))
    assert wl.linear(x, weight, epilogue=lambda h: 1.5).eq(1.5).all()


ROLES = ("x", "weight", "bias", "gain", "shift", "scale", "residual", "operand", "closed over")


def layer(t, wanting, **options):
    """A call in which only one tensor requires a gradient."""
    shapes = (M, K), (N, K), (N,), (K,), (K,), (N,), (M, N), (M, 1), ()
    tensors = {name: t(*shape).requires_grad_(name == wanting) for name, shape in zip(ROLES, shapes, strict=True)}
    x, weight, bias, gain, shift, scale, residual, operand, closed = tensors.values()
    options |= {"scale": scale, "residual": residual, "epilogue": lambda h, a: h * a + closed, "operands": (operand,)}
    return partial(wl.linear, x, weight, bias, norm=wl.Norm.layer(gain, shift, 1e-5), **options)


@pytest.mark.parametrize("into", ["fresh", "out", "view"])
@pytest.mark.parametrize("wanting", ROLES)
def test_inference_runs_with_gradients_on_and_backward_raises(t, wanting, into):
    whole = t(M + 1, N)
    out = {"fresh": None, "out": t(M, N), "view": whole[1:]}[into]
    call = layer(t, wanting, out=out)
    with torch.no_grad():
        expected = call().clone()
    got = call()
    assert torch.equal(got, expected)
    assert out is None or got is out
    got.mul_(2)  # as an in-place activation would
    with pytest.raises(RuntimeError, match="have no gradient"):
        (whole if into == "view" else got).sum().backward()


@pytest.mark.parametrize("wanting", range(3))
def test_a_norms_backward_raises(t, wanting):
    x, gain, shift = (t(K).requires_grad_(index == wanting) for index in range(3))
    with pytest.raises(RuntimeError, match="have no gradient"):
        (wl.Norm.layer(gain, shift, 1e-5)(x) + x).sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_gradient_is_recorded_when_none_is_asked_for(t, mode):
    call, gain = layer(t, "weight"), t(N).requires_grad_()
    with mode():
        fresh, written = call(), call(out=t(M, N))
        normed = wl.Norm.rms(gain, 1e-5)(fresh)
    assert torch.equal(fresh, written)
    assert not any(tensor.requires_grad for tensor in (fresh, written, normed))


def test_an_inference_tensor_may_meet_a_parameter_later(t):
    weight = torch.nn.Parameter(t(N, K))
    with torch.inference_mode():
        x = t(M, K)
        expected = wl.linear(x, weight)
    assert torch.equal(wl.linear(x, weight), expected)


def test_out_cuts_no_gradient_in_silence(t):
    x, weight, source = t(M, K), t(N, K), t(M, N).requires_grad_()
    stream = source * 2
    with pytest.raises(RuntimeError, match="have no gradient"):
        wl.linear(x, weight, residual=stream, out=stream).sum().backward()

    saved = t(M, N)
    loss = (source * saved).sum()
    wl.linear(x, weight, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_leaf_that_wants_a_gradient_is_not_written(t):
    leaf = t(M, N).requires_grad_()
    kept = leaf.detach().clone()
    for out in leaf, leaf[:]:
        with refused(ValueError, "out is a leaf tensor that requires grad"):
            wl.linear(t(M, K), t(N, K), out=out)
    assert torch.equal(leaf, kept)


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore::warploom.FallbackWarning")
def test_a_subclass_runs_the_reference_and_keeps_its_type_and_true_gradient(t, device):
    x, weight, before = t(M, K).requires_grad_(), t(N, K), wl.stats()
    got = wl.linear(x.as_subclass(Tagged), weight, activation="relu")
    expected = F.linear(x.float(), weight.float()).relu().to(BF)
    assert type(got) is Tagged
    assert torch.equal(got, expected)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, expected)))
    assert type(wl.Norm.rms(None, 1e-5)(x.detach().as_subclass(Tagged))) is Tagged
    assert (wl.stats().launches, wl.stats().fallbacks) == (before.launches, before.fallbacks + 2 * (device == "cuda"))


@pytest.mark.filterwarnings("ignore::warploom.FallbackWarning")
def test_vmap_runs_the_reference(t):
    x, weight = t(3, M, K), t(N, K)
    got = torch.vmap(lambda rows: wl.linear(rows, weight))(x)
    torch.testing.assert_close(got, F.linear(x.float(), weight.float()).to(BF))


def test_a_fallback_warning_points_at_the_callers_line(lenient, monkeypatch):
    never = eval('lambda operator, *_, **__: bool(fall_back(operator, "a test"))', vars(fallback))  # a frame of its own
    monkeypatch.setattr(fallback, "has_kernel", never)
    with pytest.warns(wl.FallbackWarning) as caught:
        wl.linear(torch.ones(K), torch.ones(N, K))
        wl.Norm.rms(None, 1e-5)(torch.ones(K))
        wl.route(torch.ones(K), 2)
    assert [warning.filename for warning in caught] == [__file__] * 3

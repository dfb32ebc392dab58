"""wl.linear and wl.Norm under torch.compile with PyTorch's own backends, torch.export and opcheck."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import warploom as wl
from warploom.gemm.tracer import trace_function
from warploom.ops.linear.api import LinearCall
from warploom.ops.norm.api import NormCall

BF, N, K = torch.bfloat16, 16, 8


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def t(device):
    return lambda *shape, dtype=BF: torch.randn(shape, device=device).to(dtype)


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


def capped(h, mask, cap, rows):
    return torch.where(mask, cap * torch.tanh(h / cap), F.relu(h, inplace=True) * rows)


# Of x [batch, K], a weight [N, K], vectors [K] and [N], and a residual [batch, N].
CALLS = {
    "plain": lambda x, w, k, n, r: wl.linear(x, w),
    "fused": lambda x, w, k, n, r: wl.linear(
        x, w, n, norm=wl.Norm.layer(k, k, 1e-5), activation="gelu", scale=0.5, residual=r, constant_weight=True
    ),
    "blocks": lambda x, w, k, n, r: wl.linear(
        x, (w, w.flip(0)), (None, n), activation="silu", gated=True, scale=n, out_dtype=torch.float32
    ),
    "leading dimensions": lambda x, w, k, n, r: wl.linear(x[None].expand(2, -1, -1), w, residual=r),
    "epilogue": lambda x, w, k, n, r: wl.linear(x, w, epilogue=capped, operands=(n > 0, 3.0, r[:, :1])),
    "closure": lambda x, w, k, n, r: wl.linear(x, w, epilogue=lambda h: h.sigmoid() * n + r),
    "constant": lambda x, w, k, n, r: wl.linear(x, w, epilogue=lambda h: 1.5),
    "out": lambda x, w, k, n, r: wl.linear(x, w, n, out=r),
    "out is residual": lambda x, w, k, n, r: wl.linear(x, w, residual=r, out=r, epilogue=torch.tanh),
    "rms norm": lambda x, w, k, n, r: wl.Norm.rms(k, 1e-5, offset=1.0)(x),
    "bare norm": lambda x, w, k, n, r: wl.Norm.layer(None, None, 0)(x),
}


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_batches_of_two_and_three(t, name):
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(CALLS[name], backend=counter, dynamic=True)
    for batch in 2, 3:
        inputs = t(batch, K), t(N, K), t(K), t(N), t(batch, N)
        copies = [tensor.clone() for tensor in inputs]
        got = function(*inputs)
        torch.testing.assert_close(got, CALLS[name](*copies), check_stride=True)
        torch.testing.assert_close(list(inputs), copies)
        assert (got is inputs[-1]) == name.startswith("out")
    assert counter.frame_count == 1
    assert "torch.ops.warploom." in counter.graphs[0].code


def test_changed_numbers_and_weights_take_effect(t):
    def function(x, weight, norm, scale):
        return wl.linear(x, weight, norm=norm, scale=scale, epilogue=torch.add, operands=(scale,))

    x, weight, fast = t(2, K), t(N, K), compiled(function)
    for number in 0.5, 2.0, 3.0:
        inputs = x, weight.copy_(t(N, K)), wl.Norm.rms(t(K), number), number
        torch.testing.assert_close(fast(*inputs), function(*inputs))


def test_the_result_never_aliases_an_operand(t):
    operand = t(2, N, dtype=torch.float32)
    function = compiled(lambda x, w, a: wl.linear(x, w, epilogue=lambda h, a: a, operands=(a,), out_dtype=a.dtype))
    got = function(t(2, K), t(N, K), operand)
    assert torch.equal(got, operand)
    assert got.data_ptr() != operand.data_ptr()


@pytest.mark.parametrize("name", ["fused", "epilogue", "out", "rms norm"])
def test_parameters_run_without_no_grad_and_backward_raises(t, name):
    x, residual, parameters = t(2, K), t(2, N), [torch.nn.Parameter(tensor) for tensor in (t(N, K), t(K), t(N))]
    got = compiled(CALLS[name])(x, *parameters, residual.clone())
    torch.testing.assert_close(got, CALLS[name](x, *parameters, residual))
    with pytest.raises(RuntimeError, match="have no gradient"):
        got.sum().backward()


def test_inference_mode(t):
    with torch.inference_mode():
        inputs = t(2, K), t(N, K), t(K), t(N), t(2, N)
        assert torch.equal(compiled(CALLS["fused"])(*inputs), CALLS["fused"](*inputs))


def test_a_bad_argument_is_still_named(t):
    x, weight, bias = t(2, K), t(N, K), t(K)
    with pytest.raises(ValueError, match=r"bias has shape \[8\]"):
        compiled(lambda: wl.linear(x, weight, bias), fullgraph=False)()


def test_the_first_use_may_be_inside_a_compiled_function():
    code = """if True:
        import torch, warploom as wl

        def function(x):
            return wl.linear(x, x, norm=wl.Norm.rms(x[0], 1e-5), epilogue=torch.tanh)

        x = torch.randn(8, 8)
        torch.testing.assert_close(torch.compile(function, backend="aot_eager", fullgraph=True)(x), function(x))
    """
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, child.stderr[-3000:]


class Block(torch.nn.Module):
    def __init__(self, t):
        super().__init__()
        self.weight, self.gain, self.shift = map(torch.nn.Parameter, (t(N, K), t(K), t(N)))

    def forward(self, x):
        norm = wl.Norm.rms(self.gain, 1e-5)
        h = wl.linear(x, self.weight, norm=norm, epilogue=lambda h: h.tanh() * torch.tensor(2.0) + self.shift)
        return wl.linear(h, self.weight.T, residual=norm(x), activation="relu")


@pytest.mark.filterwarnings("ignore:.*an autograd kernel was not registered")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(t, strict, mode):
    block, x = Block(t), t(5, K)
    with mode():
        program = torch.export.export(
            block, (t(2, K),), dynamic_shapes=({0: torch.export.Dim("batch")},), strict=strict
        )
        assert "warploom.linear" in str(program)
        torch.testing.assert_close(program.module()(x), block(x))
    with pytest.raises(RuntimeError, match="have no gradient"):
        (program.module()(x.requires_grad_()) + x).sum().backward()


def test_opcheck(t):
    x, weight, gain, row = t(3, K), t(N, K), t(K), t(N)
    program, first_operand = (trace_function(f, (row,))[0] for f in (lambda h, a: h.tanh() * a + 2, lambda h, a: a))
    wide, blocks = torch.float32, {"weights": (weight, t(N, K)), "biases": (None, row)}
    tail = {"activation": "silu", "gated": True, "scale": row, "factor": 0.5, "residual": t(3, N), "out_dtype": wide}
    for call in [
        LinearCall(x, weights=(weight,)),
        LinearCall(x, weights=(weight,), program=first_operand, operands=(t(3, N, dtype=wide),), out_dtype=wide),
        LinearCall(x, norm=wl.Norm.layer(gain, gain, 1e-5), program=program, operands=(row,), **blocks, **tail),
        NormCall(t(K, 3).T, wl.Norm.rms(gain, 1e-5, offset=1.0)),
    ]:
        assert set(torch.library.opcheck(call.overload, call.flatten()).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["inductor", "warploom"])
def test_inductor_never_prints_a_chain_of_layers(monkeypatch, backend):
    """Each layer reads the last twice, so the text would double with every one, and a deep model never compile."""
    from torch._inductor import ir, lowering

    printed, norm = [], wl.Norm.rms(None, 1e-5)
    for name in "__str__", "__repr__":
        monkeypatch.setattr(ir.ExternKernel, name, lambda node: printed.append(node) or "")
    monkeypatch.delitem(lowering.lowerings, torch.ops.warploom.norm.default, raising=False)

    def layers(x, weight):
        for _ in range(3):
            x = wl.linear(x, weight, residual=x)
        return norm(x)

    x, weight = torch.randn(2, 8, 8).bfloat16()
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        assert torch.equal(torch.compile(layers, backend=backend, fullgraph=True)(x, weight), layers(x, weight))
    assert not printed

"""torch.compile, export and gradients; and that the kernels compile cleanly, which needs no GPU."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from moe_oracle import FP8, SCHEMES, layer
from test_kernels_compile import assert_clean, empty
from torch._dynamo.testing import CompileCounterWithBackend

import warploom as wl
from warploom.bench.runner import check
from warploom.bench.suite import Random
from warploom.bench.suites import moe as suite
from warploom.formats.api import unwrap
from warploom.formats.packed import flatten
from warploom.ops.dispatch import dispatch
from warploom.ops.moe import kernels
from warploom.ops.moe.api import MoeCall, RoutedCall
from warploom.ops.moe.gate import Gate
from warploom.ops.moe.routing import Routing
from warploom.runtime.compiler import compile_kernel
from warploom.runtime.layout import Layout
from warploom.runtime.plan import dry_run
from warploom.runtime.target import H100


def block(x, gate_up, down, ends):
    ids, weights = wl.route(x[:, :8], 2)
    return wl.moe(x, gate_up, down, ids, weights), wl.grouped_linear(x, gate_up, ends)


def inputs(device, tokens, scheme="dense"):
    call = layer(device, tokens, scheme=scheme)
    return call["x"].clone(), call["gate_up"], call["down"], torch.arange(8, device=device) // 2


@pytest.mark.parametrize("scheme", ["dense", "w8a16", "fp8 blocks"])
def test_one_graph_serves_other_batches(device, scheme):
    torch.compiler.reset()
    counter, (_, *rest) = CompileCounterWithBackend("aot_eager"), inputs(device, 3, scheme)
    fast = torch.compile(block, backend=counter, fullgraph=True, dynamic=True)
    for tokens in 3, 5:
        x = inputs(device, tokens)[0]
        torch.testing.assert_close(fast(x, *rest), block(x, *rest), rtol=0, atol=0, check_stride=True)
    assert counter.frame_count == 1 and counter.graphs[-1].code.count("torch.ops.warploom.") == 3


@pytest.mark.gpu
def test_under_inductor():
    given = inputs("cuda", 5, "fp8")
    torch.testing.assert_close(torch.compile(block, fullgraph=True)(*given), block(*given), rtol=0, atol=0)


def test_export(device):
    class Block(torch.nn.Module):
        def forward(self, *given):
            return block(*given)

    given = inputs(device, 3)
    torch.testing.assert_close(torch.export.export(Block(), given).module()(*given), block(*given), rtol=0, atol=0)


def test_opcheck(device):
    call, ends = layer(device, 3), torch.arange(8, device=device) // 2
    call, packed = {name: tensor.clone() for name, tensor in call.items()}, wl.quantize(call["gate_up"], "w8a16")
    x, gate_up, down, ids, weights = call.values()
    mixture = MoeCall(x, None, Gate("silu", limit=1.0), gate_up, down, None, None, x, None, None, ids, weights)
    for operator, arguments in [
        (torch.ops.warploom.route, (call["x"][:, :8].clone(), 2, True, "sigmoid", x[0, :8].clone(), 4, 2, 2, 2.5)),
        (torch.ops.warploom.moe, mixture.flatten()),
        (torch.ops.warploom.grouped_linear, (x, *flatten([unwrap(packed)]), ends)),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_inference_needs_no_no_grad_and_backward_raises(device, compiles):
    def everything(x, *rest):
        return *block(x, *rest), wl.route(x[:, :8], 2)[1]

    x, *rest = inputs(device, 3)
    expected = everything(x, *rest)
    run = torch.compile(everything, backend="aot_eager", fullgraph=True) if compiles else everything
    for index, right in enumerate(expected):
        got = run(x.requires_grad_(), *rest)[index]
        assert torch.equal(got, right)
        with pytest.raises(RuntimeError, match="have no gradient"):
            got.sum().backward()


def meta_layer(tokens, scheme, count=128, top_k=8, hidden=2048, inner=768):
    def bank(n, k):
        if scheme == "fp8 blocks":
            scales = empty(count, n // 128, k // 128, dtype=torch.float32)
            return wl.QuantizedWeight(empty(count, n, k, dtype=FP8), scales, "fp8", block=(128, 128))
        return empty(count, n, k) if scheme == "dense" else wl.quantize(empty(count, n, k), scheme)

    routed = empty(tokens, top_k, dtype=torch.int64), empty(tokens, top_k, dtype=torch.float32)
    return empty(tokens, hidden), bank(2 * inner, hidden), bank(hidden, inner), *routed


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_dry_run_covers_every_number_of_tokens(scheme):
    with dry_run(H100) as known:
        wl.moe(*meta_layer(100, scheme))
    with dry_run(H100, every_size=False) as needed:
        for tokens in 1, 2, 16, 100, 200, 700, 4096, 50000:
            wl.moe(*meta_layer(tokens, scheme))
    assert needed <= known and len(known) <= 28


@pytest.mark.parametrize(("scheme", "tokens"), [("dense", 16), ("dense", 4096), ("fp8 blocks", 4096)])
def test_a_layers_kernels_are_clean(scheme, tokens):
    assert_clean(lambda: wl.moe(*meta_layer(tokens, scheme)), every_size=False)


@pytest.mark.parametrize(("scheme", "tokens"), [("mxfp4", 1), ("dense", 4096)])
def test_gpt_oss_kernels_are_clean(scheme, tokens):
    x, gate_up, down, *_ = meta_layer(tokens, scheme, 32, 4, 2880, 2880)
    experts = Gate("silu", 1.702, 7.0, 1.0, True), unwrap(gate_up), unwrap(down), empty(32, 5760), empty(32, 2880)
    logits, router = (empty(tokens, 32, dtype=torch.float), ()) if tokens > 1 else (None, (empty(32, 2880), empty(32)))
    choice = logits, Routing(4), wl.Norm.rms(empty(2880), 1e-5), 0, *router
    assert_clean(lambda: dispatch(RoutedCall(x, None, *experts, x, None, None, *choice)), every_size=False)


@pytest.mark.parametrize(("count", "hidden", "projects"), [(128, 2048, True), (512, 2048, False)])
def test_the_dispatching_kernel_is_clean(count, hidden, projects):
    x, gate_up, down, *_ = meta_layer(1, "dense", count, 8, hidden)
    logits, router = (None, empty(count, hidden)) if projects else (empty(1, count, dtype=torch.float32), None)
    choice = logits, Routing(8), wl.Norm.rms(empty(hidden), 1e-6), 0, router
    call = RoutedCall(x, None, Gate("silu"), gate_up, down, None, None, x, None, None, *choice)
    compiled = compile_kernel(call.plan(H100).launches[0].kernel)
    assert not compiled.defects and "warning" not in compiled.log


def test_the_small_kernels_are_clean():
    def dense(*shape, dtype=torch.int32):
        return Layout.dense(0, shape, dtype)

    swapped = Layout(0, (2, 3, 8), (8, 16, 1), torch.int64)
    launches = [kernels.arrange(swapped, 8, 64, dense(9, 4), dense(48), H100)]
    for index, dtype, size in (torch.int32, torch.float16, 77), (torch.int64, torch.bfloat16, 1024):
        rows, ids, weights = dense(9, size, dtype=dtype), dense(9, 8, dtype=index), dense(9, 8, dtype=torch.float32)
        added = SimpleNamespace(residual=rows, shared=rows, shared_logits=weights)
        launches += [
            kernels.arrange(ids, size, 64, dense(9, 4), dense(72), H100),
            kernels.arrange_groups(dense(size, dtype=index), 64, dense(9, 4), rows, H100),
            kernels.combine(added, rows, dense(72), weights, rows, H100),
        ]
    for options in {}, {"renormalize": False}, {"score": "sigmoid", "bias": empty(256), "groups": 8, "group_top": 2}:
        assert_clean(partial(wl.route, empty(9, 256), 8, **options))
    for launch in launches:
        compiled = compile_kernel(launch.kernel)
        assert "registers" in compiled.log and not compiled.defects and "warning" not in compiled.log


def test_the_benchmarks_contenders_agree(device):
    case = suite.layer(Random(torch.bfloat16, device), 7, 8, 2, 256, 128)
    for contender in case.ours, case.peers["grouped_mm"]:
        accuracy = check(replace(case, ours=contender), case.inputs())
        assert accuracy.error <= accuracy.allowed

"""torch.compile, export and gradients."""

from dataclasses import replace

import pytest
import torch
from conv_oracle import BF, HALF, layer, statistics, whole
from torch._dynamo.testing import CompileCounterWithBackend

import warploom as wl
from warploom.bench.runner import check
from warploom.bench.suite import Random
from warploom.bench.suites import conv as suite
from warploom.ops.conv.api import ConvCall
from warploom.ops.conv.reference import BatchNorm


def block(x, weight, bias, norm):
    h = wl.conv2d(x, weight, bias, padding="same", batch_norm=norm, activation="relu", residual=x)
    return wl.conv2d(h, weight, bias, 2, (1, 0))


def inputs(device, batch=2, size=9):
    x, weight, bias = (t.clone() for t in layer(device, batch, 64, size, size + 1, 64, 3, 3))
    *vectors, eps = statistics(device, 64)
    norm = (*(vector.clone() for vector in vectors), eps)
    return x, weight / 16, bias, norm


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_stride=True)


def test_one_graph_serves_other_batches_and_images(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    fast = torch.compile(block, backend=counter, fullgraph=True, dynamic=True)
    fast(*inputs(device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for given in inputs(device, 5), inputs(device, 4, 12):
            assert_identical(fast(*given), block(*given))
    assert counter.graphs[-1].code.count("torch.ops.warploom.conv2d") == 2


def test_numbers_may_change_between_compiled_calls(device):
    """The second value of an argument reaches the tracer as a symbol."""
    torch.compiler.reset()
    fast, (x, weight, bias, _) = torch.compile(wl.conv2d, backend="aot_eager", fullgraph=True), inputs(device)
    x, weight = x.contiguous(), weight.contiguous()
    for numbers in (1, 0, 1), (2, 1, 2), (3, 2, 1):
        assert_identical(fast(x[0], weight, bias, *numbers), wl.conv2d(x[0], weight, bias, *numbers))


@pytest.mark.gpu
def test_under_inductor():
    given = inputs("cuda")
    assert_identical(torch.compile(block, fullgraph=True)(*given), block(*given))


def test_export(device):
    x, *rest = inputs(device)

    class Block(torch.nn.Module):
        def forward(self, x):
            return block(x, *rest)

    exported = torch.export.export(Block(), (x,), dynamic_shapes=({0: torch.export.Dim("batch", min=2)},)).module()
    x = inputs(device, 3)[0]
    assert_identical(exported(x), block(x, *rest))


def test_opcheck(device):
    x, weight, bias, norm = inputs(device)
    small = whole(device, *x.shape, dtype=torch.uint8, low=0).clone(), (weight * 16).to(torch.int8)
    for call in [
        ConvCall(x, weight, x, bias=bias, batch_norm=BatchNorm(*norm), padding=(1,) * 4, channels_last=True),
        ConvCall(x, weight, bias=bias, activation="relu", channels_last=False),
        ConvCall(*small, scale=norm[1], bias=bias.float(), channels_last=True, out_scale=0.5, out_dtype=torch.uint8),
    ]:
        assert set(torch.library.opcheck(call.overload, call.flatten()).values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_inference_needs_no_no_grad_and_backward_raises(device, compiles):
    torch.compiler.reset()
    given = inputs(device)
    expected = block(*given)
    given[3][2].requires_grad_()
    got = (torch.compile(block, backend="aot_eager", fullgraph=True) if compiles else block)(*given)
    assert_identical(got, expected)
    with pytest.raises(RuntimeError, match="have no gradient"):
        got.sum().backward()


@pytest.mark.parametrize(("dtype", "sizes"), [(BF, (2, 64, 9, 40, 3, 2)), (HALF, (2, 3, 16, 64, 7, 2))])
def test_the_benchmarks_contenders_agree(device, dtype, sizes):
    case = suite.with_relu(Random(dtype, device), *sizes)
    for contender in case.ours, *case.peers.values():
        accuracy = check(replace(case, ours=contender), case.inputs())
        assert accuracy.error <= accuracy.allowed

"""The engine's call, which routes and normalises for itself: in one launch at few tokens."""

from dataclasses import replace

import pytest
import torch
from attention.attention_inputs import normal
from moe_oracle import layer
from traps import poisoned

import warploom as wl
from warploom.formats.api import unwrap
from warploom.ops.dispatch import dispatch
from warploom.ops.moe.api import RoutedCall
from warploom.ops.moe.gate import Gate
from warploom.ops.moe.kernels import can_project
from warploom.ops.moe.routing import Routing
from warploom.runtime.layout import Layout
from warploom.runtime.target import H100


def routed(x, gate_up, down, logits, top_k, norm, first=0):
    experts = Gate("silu"), unwrap(gate_up), unwrap(down), None, None
    return RoutedCall(x, None, *experts, x, None, None, logits, Routing(top_k), norm, first)


@pytest.mark.parametrize(
    ("tokens", "held", "top_k", "hidden", "scheme", "launches"),
    [(1, range(8), 2, 256, "dense", 4), (32, range(2, 5), 8, 256, "dense", 4), (33, range(2, 5), 2, 256, "dense", 6),
     (17, range(500), 30, 77, "dense", 4), (5, range(8), 2, 256, "fp8", 5), (2, range(8), 2, 4160, "mxfp4", 4),
     (3, range(8), 2, 256, "int4_ordered", 5)],
    ids=str,
)  # fmt: skip
def test_it_is_its_parts(device, tokens, held, top_k, hidden, scheme, launches):
    """Its norm may round otherwise, having more threads to a row."""
    x, gate_up, down, *_ = layer(device, tokens, len(held), 1, hidden, 32 if top_k > 8 else 128, scheme).values()
    logits = normal(device, tokens, max(8, len(held)), dtype=torch.float32)
    norm = wl.Norm.rms(normal(device, hidden), 1e-6)
    ids, weights = wl.route(logits, top_k)
    ids = torch.where(ids < held.stop, ids - held.start, -1)
    expected, before = wl.moe(norm(x), gate_up, down, ids, weights, residual=x), wl.stats()
    with poisoned():
        got = dispatch(call := routed(x, gate_up, down, logits, top_k, norm, held.start))
    assert wl.stats().fallbacks == before.fallbacks and len(call.plan(H100).launches) == launches
    torch.testing.assert_close(got, expected, rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize(
    ("tokens", "count", "hidden", "biased"), [(1, 128, 2048, False), (8, 37, 2880, True), (3, 8, 72, True)]
)
def test_it_may_compute_the_logits_too(device, tokens, count, hidden, biased):
    """Every expert is chosen, so that a near tie changes nothing and each logit counts."""
    x, gate_up, down, *_ = layer(device, tokens, count, 1, hidden, 16).values()
    router, bias = normal(device, count, hidden, scale=hidden**-0.5), normal(device, count) if biased else None
    norm = wl.Norm.rms(normal(device, hidden, scale=0.3), 1e-6, offset=1.0)
    call = routed(x * 5, gate_up, down, wl.linear(x * 5, router, bias, norm=norm, out_dtype=torch.float32), count, norm)
    call.residual = None
    assert can_project(Layout.of(call.x, 0), Layout.of(router, 0), count)
    with poisoned():
        got = dispatch(replace(call, logits=None, router=router, router_bias=bias))
    expected = dispatch(call)
    torch.testing.assert_close(got, expected, rtol=0, atol=2**-6 * float(expected.abs().max()))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 7, 40])
def test_layers_that_start_early_see_no_stale_table(tokens):
    """Each is handed the last one's scratch, and chooses other experts by its result."""
    x, gate_up, down, *_ = layer("cuda", tokens).values()
    norm = wl.Norm.rms(normal("cuda", 256), 1e-6)

    def chain(pause):
        h = x
        for _ in range(40):
            h = dispatch(routed(h, gate_up, down, h[:, :8], 2, norm))
            pause()
        return h

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(got, expected)

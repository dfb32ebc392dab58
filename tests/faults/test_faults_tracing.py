"""Whatever watches PyTorch's dispatcher, which a launch bypasses, gets the right result or an error."""

import pytest
import torch
from attention.attention_inputs import indices, normal
from operator_cases import CASES, Case, assert_near
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from traps import WITH_JIT_TRACE
from voxels import voxels_oracle

import warploom as wl

pytestmark = pytest.mark.filterwarnings(
    "ignore::warploom.FallbackWarning", "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"
)


def rope(device):
    turn = wl.Rope(normal(device, 9, 32), normal(device, 9, 32))
    return Case(turn, (normal(device, 3, 2, 64), indices(device, [0, 8, 3])))


def append(device):
    def function(k, slots):
        pages = k.new_zeros(4, 16, 2, 64), k.new_zeros(4, 16, 2, 64)
        wl.append_kv(k, k, *pages, slots)
        return pages[0] + pages[1]

    return Case(function, (normal(device, 3, 2, 64), indices(device, [0, 63, 20])))


def into_out(device):
    def function(x, weight, gain):
        out = x.clone()
        wl.linear(x, weight, residual=out, out=out, epilogue=lambda h: h * gain)
        return out

    return Case(function, (normal(device, 8, 64), normal(device, 64, 64), normal(device, 64)))


ONE_OF_EACH = "linear, few", "norm", "weights, w8a16", "weights, blocks", "attention", "paged_attention", "route"
ONE_OF_EACH += "grouped_linear", "moe", "conv2d, stem", "sparse_conv3d", "lstm, resident", "gated_delta_net"
EACH = {name: CASES[name] for name in ONE_OF_EACH} | {"rope": rope, "append_kv": append, "out": into_out}


@pytest.fixture(params=EACH)
def case(request, device):
    """Warm, so that a remembered plan is in play."""
    made = EACH[request.param](device)
    made()
    return made


def halved(case):
    return case.given[0] / -2, *case.given[1:]


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_operator(case, pre_dispatch):
    graph, before = make_fx(lambda *given: case.function(*given), pre_dispatch=pre_dispatch)(*case.given), wl.stats()
    assert "torch.ops.warploom." in graph.code
    assert torch.equal(graph(*halved(case)), case.function(*halved(case)))
    assert wl.stats().fallbacks == before.fallbacks


def test_make_fx_follows_other_experts_than_its_examples(device, lenient):
    x, gate_up, down, ids, weights = CASES["moe"](device).given

    def mixture(ids):
        return wl.moe(x, gate_up, down, ids, weights)

    for function in mixture, torch.func.functionalize(mixture):
        assert_near(make_fx(function)(torch.zeros_like(ids))(ids), mixture(ids), function)


def test_a_dispatch_mode_sees_the_operator_and_changes_no_bit(case):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            seen.add(operator.namespace)
            return operator(*arguments, **options or {})

    seen = set()
    with Recorder():
        got = case()
    assert "warploom" in seen and torch.equal(got, case())


def test_functionalize_launches_nothing_on_its_null_pointers(case, lenient):
    assert_near(torch.func.functionalize(case.function)(*case.given), case(), "functionalize")


def test_a_tangent_is_refused(case):
    x, *rest = case.given
    with forward_ad.dual_level():
        with pytest.raises(RuntimeError, match="no forward-mode tangent"):
            case.function(forward_ad.make_dual(x.clone(), torch.ones_like(x)), *rest)
        inside = case()
    assert torch.equal(inside, case())
    with pytest.raises(RuntimeError, match="no forward-mode tangent"):
        torch.func.jvp(lambda x: case.function(x, *rest), (x.clone(),), (torch.ones_like(x),))


def test_a_transform_may_call_an_operator_on_constants(case):
    one = torch.ones((), device=case.given[0].device)
    got = torch.func.grad(lambda gain: (gain * case().float()).square().sum())(one)
    torch.testing.assert_close(got, 2 * case().float().square().sum(), rtol=2**-6, atol=0)


@pytest.fixture
def layer(device):
    weight = normal(device, 64, 64)
    return lambda x: wl.linear(x, weight) + x


def test_a_recorded_operator_drops_no_derivative(device, layer):
    x = normal(device, 8, 64).clone()
    graph = make_fx(layer)(x)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode tangent"):
        graph(forward_ad.make_dual(x, x.clone()))
    with pytest.raises(RuntimeError, match="no forward-mode tangent"):
        torch.func.jvp(graph, (x,), (x,))
    with pytest.raises(RuntimeError, match="have no gradient"):
        torch.func.grad(lambda x: graph(x).sum())(x)
    with forward_ad.dual_level(), FlopCounterMode(display=False):
        assert torch.equal(graph(x), layer(x))
        with pytest.raises(RuntimeError, match="no forward-mode tangent"):
            graph(forward_ad.make_dual(x, x.clone()))


def test_vmap_still_loops_over_a_recorded_operator(device):
    x, norm = normal(device, 3, 8, 64), wl.Norm.rms(torch.nn.Parameter(normal(device, 64)), 1e-5)
    assert torch.equal(torch.vmap(make_fx(lambda x: norm(x))(x[0]))(x), norm(x))


def test_a_compiled_function_drops_no_tangent(device, layer):
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.clone()))).tangent

    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="no forward-mode tangent"):
        torch.compile(tangent, backend="aot_eager")(normal(device, 8, 64).clone())


def test_a_scalar_that_an_epilogue_closes_over_is_no_constant(device):
    x = normal(device, 64, 64)

    def scaled(gain):
        return wl.linear(x, x, epilogue=lambda h: h * gain)

    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode tangent"):
        scaled(forward_ad.make_dual(torch.tensor(2.0), torch.tensor(1.0)))
    assert torch.equal(make_fx(scaled)(torch.tensor(2.0))(torch.tensor(3.0)), scaled(torch.tensor(3.0)))


def test_a_voxel_map_is_not_traced(device):
    with pytest.raises(RuntimeError, match="build the map beforehand"):
        make_fx(lambda sites: wl.voxel_map(sites, 2, stride=2).coordinates)(voxels_oracle.cloud(device, 30))


@WITH_JIT_TRACE
def test_jit_trace_keeps_no_lengths():
    lstm, packed = wl.LSTM.from_torch(torch.nn.LSTM(4, 6)), pack_sequence([torch.ones(3, 4), torch.ones(1, 4)])
    with pytest.raises(RuntimeError, match="would keep this PackedSequence's lengths"):
        torch.jit.trace(lambda sizes: lstm(packed._replace(batch_sizes=sizes))[0].data, packed.batch_sizes)


def test_an_lstm_cuts_no_gradient_of_a_subclass():
    class Tagged(torch.Tensor):
        pass

    lstm, x = wl.LSTM.from_torch(torch.nn.LSTM(4, 6)), torch.ones(3, 1, 4, requires_grad=True)
    assert lstm(x.as_subclass(Tagged))[0].requires_grad


def test_a_users_kernel_refuses_what_cannot_follow_it():
    source = "INLINE void run(const Arguments& a) { a.x[0] = 1; }"
    kernel, x = wl.pipeline.Kernel("fill", source, {"x": torch.float32}, threads=32), torch.zeros(4)

    def fill(x):
        kernel(1, x=x)
        return x

    for tracer in make_fx, torch.func.functionalize:
        with pytest.raises(RuntimeError, match="cannot follow fill"):
            tracer(fill)(x)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode tangent"):
        fill(forward_ad.make_dual(x, torch.ones(4)))

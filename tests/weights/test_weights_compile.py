"""Quantised and sparse weights under torch.compile and torch.export."""

import copy
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from weights_oracle import FORMS, inputs, make

import warploom as wl
from warploom.compiler import backend
from warploom.formats.api import unwrap
from warploom.ops.linear.api import LinearCall
from warploom.torch_private.inductor import interpreted

N, K = 136, 208


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def weights_on(device):
    return [copy.deepcopy(make(form, N, K, device).weight) for form in FORMS]


def layers(x, weights):
    return [wl.linear(x, weight, constant_weight=True) for weight in weights]


def agree(got, expected):
    return all(torch.equal(a, b) for a, b in zip(got, expected, strict=True))


class Model(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.own = weights_on(device)

    def forward(self, x, given):
        return layers(x, [*self.own, *given])


@pytest.mark.parametrize("name", ["inductor", "warploom"])
def test_one_graph_takes_closed_over_weights_attributes_and_arguments(device, name):
    model, closed, counter = Model(device), weights_on(device), CompileCounterWithBackend(name)

    def run(x, given):
        return model(x, given) + layers(x, closed)

    compiled = torch.compile(run, backend=counter, fullgraph=True)
    for m in 2, 3:
        model.own[:-1] = weights_on(device)[:-1]  # the graph must keep no copy; the last form's sizes would differ
        x, given = inputs(m, K, device=device).clone(), weights_on(device)[:-1]
        torch._dynamo.mark_dynamic(x, 0)
        assert agree(compiled(x, given), run(x, given))
    assert counter.frame_count == 1


def test_weights_of_other_sizes_share_a_dynamic_graph(form):
    compiled = torch.compile(layers, backend=(counter := CompileCounterWithBackend("aot_eager")), dynamic=True)
    for n, k in (520, 648), (648, 904):
        x, weights = torch.randn(17, k).bfloat16(), [copy.deepcopy(make(form, n, k, "cpu").weight)]
        assert agree(compiled(x, weights), layers(x, weights))
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads(device, strict):
    model, given, x = Model(device), weights_on(device), inputs(3, K, device=device)
    shapes = torch.export.ShapesCollection()
    shapes[example := x[:2].clone()] = {0: torch.export.Dim("batch")}
    program = torch.export.export(model, (example, given), dynamic_shapes=shapes, strict=strict)
    assert str(program.graph).count("warploom.linear") == 2 * len(FORMS)
    torch.export.save(program, file := io.BytesIO())
    given[:-1] = weights_on(device)[:-1]
    for each in program, torch.export.load(io.BytesIO(file.getvalue())):
        assert agree(each.module()(x, given), model(x, given))


def test_a_checkpoints_tensors_may_be_wrapped_inside_the_graph():
    data, scales, x = (
        torch.randint(-9, 9, (N, K), dtype=torch.int8),
        torch.rand(N, 1).half(),
        inputs(3, K, device="cpu"),
    )

    def run(x):
        return wl.linear(x, wl.QuantizedWeight(data, scales, "w8a8"))

    assert torch.equal(torch.compile(run, backend="aot_eager", fullgraph=True)(x), run(x))


def test_the_backend_fuses_an_epilogue_again_and_keeps_the_format(monkeypatch):
    graphs, rewrite = [], backend.rewrite
    monkeypatch.setattr(backend, "rewrite", lambda module: graphs.append(module.graph) or rewrite(module))
    weights, x, shift = weights_on("cpu"), inputs(3, K, device="cpu"), torch.randn(N)
    options = {"norm": wl.Norm.rms(None, 1e-5), "gated": True, "fast_accumulation": True}

    def run(x):
        return [wl.linear(x, (w, w), epilogue=lambda h: h.tanh() + shift, **options) for w in weights]

    assert agree(torch.compile(run, backend="warploom", fullgraph=True)(x), run(x))
    calls = [
        LinearCall.from_node(node) for node in graphs[0].find_nodes(op="call_function", target=LinearCall.overload)
    ]
    assert all(call.program and call.fast_accumulation for call in calls)
    assert [call.weights[0].format for call in calls] == [unwrap(w).format for w in weights]


@pytest.mark.parametrize("form", ["w8a8", "two_four"])
def test_the_backend_swaps_the_halves_of_a_packed_weight_whose_gate_comes_second(form, monkeypatch):
    graphs, rewrite = [], backend.rewrite
    monkeypatch.setattr(backend, "rewrite", lambda module: graphs.append(module.graph) or rewrite(module))
    weight, x = make(form, N, K, "cpu").weight, inputs(3, K, device="cpu")
    bias = torch.randn(N).to(x.dtype)

    def run(x):
        up, gate = wl.linear(x, weight, bias).chunk(2, -1)
        return gate.relu() * up

    with interpreted():
        found = torch.compile(run, backend="warploom", fullgraph=True)(x)
    (node,) = graphs[0].find_nodes(op="call_function", target=LinearCall.overload)
    assert LinearCall.from_node(node).gated
    up, gate = wl.linear(x, weight, bias, out_dtype=torch.float32).chunk(2, -1)
    torch.testing.assert_close(found, (gate.relu() * up).to(x.dtype))


def test_a_gradient_is_refused_and_never_left_out(form):
    x = torch.randn(3, K).bfloat16().requires_grad_()
    with pytest.raises(RuntimeError, match="have no gradient"):
        (wl.linear(x, make(form, K, K, "cpu").weight) + x).sum().backward()


@pytest.mark.parametrize(
    "form", ["w8a8", "int4_ordered", "two_four", "block_sparse"]
)  # opcheck cannot compare float8 tensors
def test_opcheck(form):
    weight = make(form, N, K, "cpu").weight
    call = LinearCall(torch.randn(3, K).bfloat16(), weights=(unwrap(weight),))
    call = call.with_tensors(None if tensor is None else tensor.clone() for tensor in call.tensors())
    assert set(torch.library.opcheck(call.overload, call.flatten()).values()) == {"SUCCESS"}

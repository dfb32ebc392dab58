"""Whole models through Inductor and warploom's kernels. Each test compiles little, so that they spread over workers."""

import copy

import pytest
import torch
from model_zoo import BERT_LAYER, EXPECTED, LAYERS, WIDTH, build, calls, check_model, check_tokens, example
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

import warploom as wl

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def runs_on_kernels():
    before = wl.stats()
    counters.clear()
    with torch._inductor.config.patch(compile_threads=1):  # a pool of compilers for each worker would only slow them
        yield
    assert wl.stats().launches > before.launches
    assert wl.stats().fallbacks == before.fallbacks
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "vit"])
def test_architectures(lowered, name):
    model = build(name, device="cuda")
    check_model(torch.compile(model, backend="warploom", fullgraph=True), model, example(name, device="cuda"))
    # On CUDA, Inductor turns RoPE's outer product of positions and frequencies into an fp32 mm.
    angles = [
        n for n in lowered[0].nodes if str(n.target) == "aten.mm.default" and n.meta["val"].dtype is torch.float32
    ]
    assert calls(lowered[0]) == ["mm"] * len(angles) + EXPECTED[name]


@pytest.mark.parametrize("shape", [(1, 128), (4, 96)])
def test_berts_encoder_needs_no_kernel_of_inductors(lowered, shape):
    encoder = build("bert", torch.float16, "cuda").encoder
    inputs = {"hidden_states": torch.randn(*shape, WIDTH, device="cuda").half()}
    fast = torch.compile(encoder, backend="warploom")
    _, (code,) = run_and_get_code(fast, **inputs)
    assert calls(lowered[0]) == BERT_LAYER * LAYERS
    assert "async_compile.triton" not in code
    check_model(fast, encoder, inputs)


def test_cuda_graphs_replay_on_new_inputs_and_weights():
    model = build("bert", torch.float16, "cuda", num_hidden_layers=1)
    fast = torch.compile(model, backend="warploom", mode="reduce-overhead")
    for _ in range(3):
        check_model(fast, model, example("bert", device="cuda"))
    model.encoder.layer[0].output.dense.weight.mul_(2)
    launches = wl.stats().launches
    check_model(fast, model, example("bert", device="cuda"))
    assert wl.stats().launches == launches


def test_dynamic_shapes(lowered):
    model = build("bert", torch.float16, "cuda", num_hidden_layers=1)
    fast = torch.compile(model, backend="warploom", dynamic=True)
    for batch, length in (3, 7), (5, 61):
        check_model(fast, model, example("bert", batch, length, device="cuda"))
    assert [calls(graph)[:-1] for graph in lowered] == [BERT_LAYER]


@pytest.mark.parametrize("cache", [None, "dynamic", "static"])
def test_generate(cache):
    model = build("llama", device="cuda", num_hidden_layers=1)
    stock, report = copy.deepcopy(model), wl.optimize(model)
    prompt = example("llama", device="cuda")["input_ids"]
    check_tokens(stock, model.generate(prompt, max_new_tokens=16, do_sample=False, cache_implementation=cache), prompt)
    assert report.as_dict()["graphs"] <= 4
    assert "8 of 8 linear layers run" in str(report)
    assert cache or model.generate.decoder.replay, report


def test_compare():
    model = build("bert", torch.float16, "cuda", num_hidden_layers=1)
    wl.optimize(model)
    inputs = example("bert", device="cuda")
    result = wl.compare(model, **inputs, attention_mask=torch.ones_like(inputs["input_ids"]))
    assert 0 < result.error <= 2 * result.stock_error

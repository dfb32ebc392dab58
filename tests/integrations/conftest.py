import pytest
import torch
from torch._inductor import compile_fx

import warploom as wl
from warploom.ops import fallback


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    wl.configure()


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that the backend hands to Inductor. They run as they are, which spares its slow code generation."""
    seen = []

    def interpret(module, inputs, **options):
        def run(arguments):
            return module(*arguments)

        seen.append(module.graph)
        run._boxed_call = True
        return run

    monkeypatch.setattr(compile_fx, "compile_fx_inner", interpret)
    return seen


@pytest.fixture
def lowered(monkeypatch):
    """The same graphs, as they were before Inductor went on to compile them."""
    seen, inner = [], compile_fx.compile_fx_inner

    def record(module, *args, **options):
        seen.append(torch.fx.Graph())
        seen[-1].graph_copy(module.graph, {})
        return inner(module, *args, **options)

    monkeypatch.setattr(compile_fx, "compile_fx_inner", record)
    return seen


@pytest.fixture
def served(monkeypatch):
    """For each call of wl.attention on a CPU, or the first of each kind on a GPU: None, or why it falls back."""
    seen, has_kernel = [], fallback.has_kernel

    def record(operator, x, plain, **options):
        if operator == "attention":
            seen.append(options.get("fallback_reason"))
        return has_kernel(operator, x, plain, **options)

    monkeypatch.setattr(fallback, "has_kernel", record)
    return seen


@pytest.fixture
def on_kernels(device, served):
    before = wl.stats()
    yield
    assert not any(served) and wl.stats().fallbacks == before.fallbacks
    assert served if device == "cpu" else wl.stats().launches > before.launches

import pytest
import torch
from torch._inductor import compile_fx

import warploom as wl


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

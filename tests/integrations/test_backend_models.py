"""The backend on whole architectures."""

import pytest
import torch
from model_zoo import BERT_LAYER, EXPECTED, LAYERS, WIDTH, build, calls, check_model, example, work
from torch._inductor.utils import run_and_get_code


@pytest.mark.parametrize("name", EXPECTED)
def test_every_linear_layer_is_fused(graphs, name):
    model = build(name)
    check_model(torch.compile(model, backend="warploom", fullgraph=True), model, example(name))
    assert [calls(graph) for graph in graphs] == [EXPECTED[name]]


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_dynamic_shapes_fuse_the_same_in_one_graph(graphs, name):
    model = build(name, torch.float16, num_hidden_layers=1)
    fast = torch.compile(model, backend="warploom", dynamic=True, fullgraph=True)
    for batch, length in (3, 7), (5, 11):
        check_model(fast, model, example(name, batch, length))
    assert [calls(graph) for graph in graphs] == [EXPECTED[name][(len(EXPECTED[name]) - 1) // LAYERS :]]


def test_a_returned_cache_keeps_its_own_memory(graphs):
    model, inputs = build("llama", num_hidden_layers=1), example("llama") | {"use_cache": True}
    found, stock = (
        run(**inputs).past_key_values.layers[0].values for run in (torch.compile(model, backend="warploom"), model)
    )
    assert found.untyped_storage().nbytes() == stock.untyped_storage().nbytes()
    assert calls(graphs[0])[:2] == ["linear2", "linear"]


def test_a_bert_layer_is_seven_launches_and_no_copy(lowered):
    encoder = build("bert", torch.float16).encoder
    inputs = {"hidden_states": torch.randn(2, 7, WIDTH).half()}
    fast = torch.compile(encoder, backend="warploom")
    _, (code,) = run_and_get_code(fast, **inputs)
    check_model(fast, encoder, inputs)
    assert calls(lowered[0]) == BERT_LAYER * LAYERS
    assert work(lowered[0]) == ["linear", "attention", "linear", "norm", "linear", "linear", "norm"] * LAYERS
    assert "cpp_fused" not in code


def masks(graph):
    return [node.kwargs.get("attn_mask") for node in graph.nodes if "scaled_dot_product" in str(node.target)]


def test_bert_is_given_a_mask_only_when_it_has_one(graphs):
    model, inputs = build("bert", num_hidden_layers=1), example("bert")
    fast = torch.compile(model, backend="warploom")
    check_model(fast, model, inputs)
    check_model(fast, model, inputs | {"attention_mask": torch.ones(2, 7, dtype=torch.int64).tril(3)})
    assert (masks(graphs[0]), work(graphs[0]).count("attention")) == ([], 1)
    assert [mask is not None for mask in masks(graphs[1])] == [True]


def test_a_mask_written_through_a_view_is_kept(graphs):
    def attend(q):
        mask = torch.ones(4, 4, dtype=torch.bool)
        mask[:, 2:].fill_(False)
        return torch.nn.functional.scaled_dot_product_attention(q, q, q, attn_mask=mask)

    q = torch.randn(1, 1, 4, 32).half()
    torch.testing.assert_close(torch.compile(attend, backend="warploom")(q), attend(q))
    assert all(masks(graphs[0]))

"""Streams, threads, graphs and dependent launch, with every form of weight."""

import math

import pytest
import torch
from traps import captured, on_new_thread, on_side_stream
from weights_oracle import inputs, make

import warploom as wl

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("m", [3, 300])]


def layer(form, n, k):
    weight = make(form, n, k, "cuda").weight
    return lambda x, **options: wl.linear(x, weight, constant_weight=True, **options)


def test_runs_on_the_callers_stream(form, m):
    run, x = layer(form, 128, 4096), inputs(m, 4096, device="cuda")
    assert torch.equal(run(x), on_side_stream(lambda: run(x), x))


def test_runs_as_a_new_threads_first_action(form, m):
    run, x = layer(form, 128, 4096), inputs(m, 4096, device="cuda")
    expected = run(x)
    assert torch.equal(on_new_thread(run, x, out=torch.full_like(expected, math.nan)), expected)


def test_a_chain_in_graphs_equals_its_synchronised_steps(form, m):
    """Each kernel starts while the last is running, and must wait for x and for its scales."""
    layers, x = [layer(form, 1024, 1024) for _ in range(3)], inputs(m, 1024, device="cuda")

    def chain(pause):
        h = x
        for step in range(30):
            h = layers[step % 3](h)
            pause()
        return h

    chain(torch.cuda.synchronize)
    graph, got = captured(chain, lambda: None)
    for _ in range(3):
        x.normal_()
        expected = chain(torch.cuda.synchronize)
        graph.replay()
        assert expected.any() and torch.equal(got, expected)

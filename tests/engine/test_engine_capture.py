"""The engine beside other threads' captures."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from engine_helpers import PATIENCE, Gate, engine_for, ids, prompts_of, tiny

import warploom as wl
from warploom.runtime.plan import dry_run
from warploom.runtime.target import H100

PROMPTS = prompts_of(5, 20)


@pytest.fixture(scope="module")
def model():
    return tiny().to("cuda", torch.bfloat16)


def generate(model):
    with engine_for(model) as engine:
        return ids(engine.generate(PROMPTS[:1], 8, 0.0))


@pytest.mark.gpu
def test_threads_may_make_engines_and_graphs_at_once(model):
    wanted, x = generate(model), torch.ones(3, device="cuda")
    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(generate, model) for _ in range(3)]
        doubled = pool.submit(lambda: [wl.graphed(lambda x: x * 2, watch=[])(x).tolist() for _ in range(20)])
    assert [answer.result() for answer in answers] == [wanted] * 3
    assert doubled.result() == [[2] * 3] * 20


@pytest.mark.gpu
def test_steps_run_during_a_callers_capture_and_neither_is_harmed(model):
    wanted, x, graph = generate(model), torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with engine_for(model) as engine:
        gate = Gate(engine)
        request = engine.submit(PROMPTS[0], 8, 0.0)
        gate.hold_after(1)
        with torch.cuda.graph(graph):
            y = x + 1
            gate.open()
            result = request.result(PATIENCE)
    graph.replay()
    assert ids([result]) == wanted and (y == 2).all()


@pytest.mark.gpu
def test_steps_wait_for_a_write_that_the_caller_has_queued():
    model = tiny().to("cuda", torch.bfloat16)
    head = model.lm_head.weight.detach()
    wanted, saved = generate(model), head.clone()
    head.zero_()
    with engine_for(model, prefix_cache=False) as engine, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        head.copy_(saved)
        assert ids(engine.generate(PROMPTS[:1], 8, 0.0)) == wanted


def test_another_threads_calls_stay_out_of_an_engines_dry_run():
    x = torch.ones(4, 64, dtype=torch.bfloat16)
    with dry_run(H100) as kernels, ThreadPoolExecutor(1) as pool:
        pool.submit(wl.linear, x, x).result()
        assert not kernels
        wl.linear(x, x)
    assert kernels

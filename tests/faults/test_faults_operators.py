"""The same traps for every operator. Where only some are listed, the others' own folders hold the test."""

from functools import cache

import pytest
import torch
from operator_cases import CASES, assert_near, names
from traps import ON_GPU, assert_repeat_together, captured, late_writer, on_new_thread, on_side_stream, replay_together

import warploom as wl
from warploom.ops import dispatch
from warploom.ops.lstm import api
from warploom.runtime import driver
from warploom.runtime.launch import RunnerCache

EVERY = pytest.mark.parametrize("name", CASES)


def only(*operators):
    return pytest.mark.parametrize("name", names(*operators))


@pytest.fixture
def case(device, name, monkeypatch):
    if name == "lstm, step by step":
        monkeypatch.setattr(dispatch, "_cache", RunnerCache())
        monkeypatch.setattr(api, "choose", lambda sizes, device: None)
    before = wl.stats()
    yield CASES[name](device)
    assert wl.stats().fallbacks == before.fallbacks and (wl.stats().launches > before.launches) == (device != "cpu")


def memory(tensor):
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


@EVERY
def test_no_input_changes_and_the_result_is_the_callers(case):
    kept = [memory(tensor).clone() for tensor in case.tensors()]
    first = case()
    expected = first.clone()
    first.zero_()
    assert torch.equal(case(), expected) and expected.any() and not first.any()
    assert all(map(torch.equal, map(memory, case.tensors()), kept))


@pytest.mark.parametrize("device", ["cpu"])
@EVERY
def test_autocast_does_not_reach_the_reference(case):
    with torch.autocast("cpu", torch.bfloat16):
        got = case()
    assert torch.equal(got, case())


@ON_GPU
@only("norm", "lstm", "gated_delta_net")
def test_runs_on_the_callers_stream_and_on_a_new_thread(case):
    expected = case()
    assert torch.equal(on_side_stream(case, case.given[0]), expected) and torch.equal(on_new_thread(case), expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("device", ["cuda:1"])
@EVERY
def test_runs_on_the_tensors_device(case):
    got = case()
    assert (got.device.index, torch.cuda.current_device()) == (1, 0)
    with torch.cuda.device(1):
        assert torch.equal(got, case())


@ON_GPU
@only("weights", "conv2d", "sparse_conv3d", "lstm", "gated_delta_net")
def test_threads_and_streams_share_nothing(case):
    x, *rest = case.given
    assert_repeat_together([case, case._replace(given=(x.neg(), *rest))], 50)


@ON_GPU
@only("norm", "weights", "conv2d", "lstm")
def test_waits_for_a_predecessor_that_signals_early(case):
    expected = case()
    for index, target in enumerate(case.tensors()):
        write_late = late_writer(target)
        for _ in range(2):
            write_late()
            assert torch.equal(case(), expected), f"with tensor {index} written late"


@ON_GPU
@only("norm", "weights", "conv2d", "gated_delta_net")
def test_runs_in_a_compute_group(case, name):
    expected = case()
    torch.cuda.synchronize()
    with torch.cuda.stream(wl.compute_groups([16])[0].stream):
        got = case()
    torch.cuda.synchronize()
    assert_near(got, expected, name)


@ON_GPU
@EVERY
def test_a_first_call_is_captured_reads_live_and_outlives_its_thread_and_sibling(case, monkeypatch):
    monkeypatch.setattr(driver, "load", cache(driver.load.__wrapped__))  # so that the capture loads every kernel
    graphs = [on_new_thread(captured, case) for _ in range(3)]
    del graphs[0]
    torch.cuda.empty_cache()
    canaries = [torch.ones(2**size, device="cuda") for size in range(8, 24)]
    for tensor in case.tensors():
        if tensor.is_floating_point() and tensor.itemsize > 1:
            tensor.data.mul_(0.75)
    replay_together(graphs)
    assert all(torch.equal(got, case()) for _, got in graphs)
    assert torch.cat(canaries).eq(1).all()

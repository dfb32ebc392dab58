"""Traps that any operator can be put through: NaN all round, poisoned memory, streams, threads and graphs."""

import contextlib
import math
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from warploom.runtime import groups, launch
from warploom.runtime.arguments import Address, Packed, Record, declare
from warploom.runtime.compiler import Kernel
from warploom.runtime.plan import Launch, Plan

ON_GPU = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
WITH_JIT_TRACE = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
MARGIN = 0 if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") else 64  # compute-sanitizer needs exact allocations
PRODUCT_DEVICE = os.environ.get("WARPLOOM_TEST_PRODUCT_DEVICE")  # see scripts/sanitize
SLEEP_CYCLES = 20_000_000  # far longer than the host takes to make a call

LATE_WRITER = """
extern "C" __global__ void late_writer(const Arguments a) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int i = 0; i < 300; i++) __nanosleep(1000);
  for (int i = threadIdx.x; i < a.count; i += blockDim.x) a.to[i] = a.source[i];
}"""


def assert_accurate(got, stock, exact):
    """The contract: at most twice PyTorch's own error, plus one rounding of the output."""
    assert got.shape == exact.shape
    if got.numel():
        allowed = 2 * (stock.double() - exact).abs().max() + torch.finfo(got.dtype).eps / 2 * exact.abs().max()
        error = (got.double() - exact).abs().max()
        assert error <= allowed, f"error {error:.3g}, allowed {allowed:.3g}"


def surrounded(shape, filler, dtype, device, shift=0):
    """A dense tensor of `filler`, with more of it on both sides. `shift` misaligns the start, in elements."""
    storage = torch.full((math.prod(shape) + 2 * MARGIN + shift,), filler, dtype=dtype, device=device)
    return storage[MARGIN + shift :][: math.prod(shape)].view(shape)


def fenced(*shape, dtype=torch.bfloat16, device="cuda", scale=1.0, shift=0, pad=0):
    """Random values with NaN on all sides. `shift` misaligns the start and `pad` widens each row, in elements."""
    tensor = surrounded((*shape[:-1], shape[-1] + pad), math.nan, dtype, device, shift)[..., : shape[-1]]
    return tensor.copy_(torch.randn(shape, device=device) * scale)


def spoil(tensor):
    return tensor.fill_(math.nan if tensor.is_floating_point() else -1)


@contextlib.contextmanager
def poisoned():
    """Results and scratch start with every bit set, which is NaN or -1, between fences that must stay so."""
    fences, fence = [], 8 * MARGIN

    def allocate(shape, strides, dtype):
        size = math.prod(shape) * dtype.itemsize
        block = torch.full((size + 2 * fence,), 255, dtype=torch.uint8, device="cuda")
        fences.extend((block[:fence], block[fence + size :]))
        inside = block[fence : fence + size]
        return inside.view(dtype).as_strided(shape, strides) if size else block.new_empty(shape, dtype=dtype)

    with mock.patch.object(launch, "allocate", allocate):
        yield
    assert not fences or torch.cat(fences).eq(255).all(), "wrote outside the result or the scratch"


def on_new_thread(function, *arguments, **options):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments, **options).result()


def on_side_stream(function, late):
    """`function()` on a new stream, on which alone the tensor `late` has its values by then."""
    values = late.clone()
    spoil(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLEEP_CYCLES)
        late.copy_(values)
        result = function()
    torch.cuda.synchronize()
    return result


def assert_repeat_together(functions, times, beside=lambda: None):
    """Each keeps giving the bits that it gave alone, on a thread and a stream of its own. So has `beside` a stream."""
    expected = [function() for function in functions]
    torch.cuda.synchronize()

    def repeat(function, right):
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.stack([function() for _ in range(times)]).eq(right).all().item()

    with torch.cuda.stream(torch.cuda.Stream()):
        beside()
    with ThreadPoolExecutor(len(functions)) as pool:
        assert all(pool.map(repeat, functions, expected))
    torch.cuda.synchronize()


def captured(function, *arguments):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*arguments)
    return graph, result


def replay_together(graphs):
    """Those that `captured` returned, each on a stream of its own."""
    torch.cuda.synchronize()
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(20):
        for stream, (graph, _) in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()


def assert_chain_holds(chain):
    """`chain(pause)` gives the same bits with a wait after each step, from a graph, and with no wait."""
    expected = chain(torch.cuda.synchronize)
    graph, got = captured(chain, lambda: None)
    graph.replay()
    assert torch.equal(got, expected) and torch.equal(chain(lambda: None), expected)


def late_writer(target):
    """A function that spoils a dense tensor, and restores it by a kernel that lets the next one start long before."""
    source = target.clone()
    assert source.stride() == target.stride() or target.is_contiguous(), "it has gaps"
    record = Record("Arguments", to=Address(torch.uint8, 1), source=Address(torch.uint8, 0), count=target.nbytes)
    kernel = Kernel("late_writer", '#include "include/threads.cuh"\n' + declare(record) + LATE_WRITER)
    runner = launch.Runner(Plan((Launch(kernel, Packed(record), 1, 1024),)), target.device, (), target.dtype)
    return lambda: runner.run([source.data_ptr()], (), spoil(target))


def each(ranks, step):
    """`step(rank)` on each local rank's stream, all from this thread."""
    torch.cuda.synchronize()
    results = []
    for rank in ranks:
        with torch.cuda.stream(rank.stream):
            results.append(step(rank))
    torch.cuda.synchronize()
    return results


def sms_of(raw_stream):
    """The size of the stream's compute group, or None if it has the whole card."""
    group = groups._by_stream.get(raw_stream)
    return group and group.sms

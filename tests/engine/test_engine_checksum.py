"""The checksum of weights: what it notices, and its kernel against the reference."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from warploom.ops.checksum.api import ChecksumCall, checksum
from warploom.runtime.compiler import compile_kernel
from warploom.runtime.target import H100


def test_changes_that_a_plain_sum_would_miss(device):
    a, b = torch.randn(2, 64, 64).to(device, torch.bfloat16)
    zeros = torch.zeros_like(a)
    variants = [[a, b], [b, a], [a.flip(0), b], [-a, b], [-a, -b], [a.T, b], [a, zeros], [zeros, a], [a]]
    assert len({int(checksum(tensors)) for tensors in variants}) == len(variants)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8, torch.float8_e4m3fn])
def test_it_depends_on_no_layout_or_device(device, dtype):
    whole = (20 * torch.randn(1100, 4104 if device == "cuda" else 264)).to(dtype)
    views = [
        lambda t: t,
        lambda t: t[:, 8:72],
        lambda t: t[:33].T,
        lambda t: t[0, 1:4],
        lambda t: t[:0],
        lambda t: t[3],
    ]
    given = whole.to(device)
    assert int(checksum([view(given) for view in views])) == int(checksum([view(whole).contiguous() for view in views]))


def test_the_kernel_compiles_cleanly():
    (compiled,) = map(compile_kernel, ChecksumCall(()).plan(H100).kernels)
    assert "registers" in compiled.log and "warning" not in compiled.log and not compiled.defects


@pytest.mark.gpu
def test_on_a_new_thread_and_a_side_stream_and_in_a_graph():
    x, graph = torch.randn(999, 64, device="cuda"), torch.cuda.CUDAGraph()

    def aside():
        with torch.cuda.stream(torch.cuda.Stream()):
            return int(checksum([x]))

    wanted = int(checksum([x.cpu()]))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(aside).result() == wanted
    with torch.cuda.graph(graph):
        total = checksum([x])
    x.neg_()
    graph.replay()
    assert int(total) == int(checksum([x.cpu()])) != wanted


@pytest.mark.gpu
@pytest.mark.heavy
def test_the_last_byte_of_five_gigabytes():
    x = torch.zeros(5 << 30, dtype=torch.uint8, device="cuda")
    before = int(checksum([x]))
    x[-1] = 1
    assert int(checksum([x])) != before

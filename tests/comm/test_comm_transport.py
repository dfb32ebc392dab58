"""What a Transport hands to the driver, with CPU tensors and all but the launch itself real. Needs no GPU."""

import contextlib
import ctypes
import functools
import re
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import warploom as wl
from warploom.comm import faults, transport as transports
from warploom.comm.call import Call, Operands
from warploom.comm.kernels import plan
from warploom.comm.kernels.workspace import Workspace
from warploom.runtime import driver
from warploom.runtime.cache import CacheMiss
from warploom.runtime.settings import settings
from warploom.torch_private import cuda

CONTEXT = plan.CommContext(Workspace(1 << 20, 3), 132, rank=1, seconds=2.5, workspaces=(1 << 40, 2 << 40, 3 << 40))
OFFSETS = [-4096, 0, 8192]
SUM = Call("all_reduce", torch.bfloat16, algorithm="two_shot")


def arguments_type(source):
    """From the kernel's own declaration."""
    types = {"int": ctypes.c_int32, "i64": ctypes.c_int64, "float": ctypes.c_float}
    for name, body in re.findall(r"struct (\w+) \{\n(.*?)\n\};", source, re.DOTALL):
        infos = re.findall(r"(\w+)(\*?) (\w+)(?:\[(\d+)\])?;", body)
        fields = [(field, ctypes.c_uint64 if star else types[kind], count) for kind, star, field, count in infos]
        fields = [(field, kind * int(count) if count else kind) for field, kind, count in fields]
        types[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return types["Arguments"]


@pytest.fixture
def gpu(monkeypatch):
    """Its `launched` lists each launch's arguments. Set its `stream`, and list in `capturing` those that are."""
    gpu = SimpleNamespace(launched=[], stream=Mock(), capturing=[], adopt_thread=Mock())

    def launch(config, kernel, table, _):
        gpu.launched.append(arguments_type(kernel.source).from_address(ctypes.c_void_p.from_address(table).value))
        gpu.launched[-1] = type(gpu.launched[-1]).from_buffer_copy(gpu.launched[-1])
        return (0,)

    @contextlib.contextmanager
    def on(stream):
        gpu.stream, before = stream, gpu.stream
        yield
        gpu.stream = before

    def capturing():
        return gpu.stream in gpu.capturing

    for owner, name, value in (
        (cuda, "current_device", lambda: None),
        (cuda, "current_raw_stream", lambda _: id(gpu.stream)),
        (cuda, "is_capturing", capturing),
        (torch.cuda, "is_current_stream_capturing", capturing),
        (torch.cuda, "current_stream", lambda: gpu.stream),
        (torch.cuda, "stream", on),
        (driver, "adopt_thread", gpu.adopt_thread),
        (driver, "load", lambda kernel, *_: (None, kernel)),
        (driver, "launch_config", Mock()),
        (driver, "_launch_kernel", launch),
        (transports, "allocate", lambda shape, _, dtype: torch.empty(shape, dtype=dtype)),
        (transports, "_captured", set()),
    ):
        monkeypatch.setattr(owner, name, value, raising=False)
    return gpu


@pytest.fixture
def transport(gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "zeros", Mock(return_value=torch.zeros(6, dtype=torch.int64)))  # which cannot be pinned
        return transports.Transport(CONTEXT, torch.empty(0))


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def test_a_fused_all_reduce(gpu, transport):
    call = SUM._replace(op="avg", overflow="scale", residual=True, width=64)
    for eps in (0.5, 0.25):  # the second finds its launcher bound
        tensor, residual, weight, bias = half(4, 64), half(4, 72)[:, :64], torch.empty(64), half(64)
        result = transport.run(call, 512, Operands(tensor, None, residual, wl.Norm.layer(weight, bias, eps)))
        amax, a = gpu.launched[-2:]
        assert bytes(amax) == bytes(a)
        tensors = a.output, a.residual, a.normed, a.weight, a.bias
        assert [t.data for t in tensors] == [t.data_ptr() for t in (tensor, residual, result.normed, weight, bias)]
        assert (a.input.data, a.outcome, a.call) == (0, result.scale.data_ptr(), call.code())
        assert (a.bytes, a.output_bytes, a.rank, a.timeout_ns, a.op, a.overflow) == (512, 512, 1, 2.5e9, 1, 2)
        assert (a.width, a.centre, a.fp32_weight, a.fp32_bias, a.eps, a.offset) == (64, 1, 1, 0, eps, 0)
        assert (a.output.axes, a.residual.axes, a.residual.run, a.residual.strides[0]) == (0, 1, 128, 144)
        assert (tuple(a.workspaces), list(a.direct_at)) == (CONTEXT.workspaces, [0, 0, 0])


def test_the_offsets_of_gathers(gpu, transport):
    out, source = half(24), half(8)
    transport.run(Call("all_gather", out.dtype), 16, Operands(out, source, received=(16,) * 3, sent=(16,)))
    transport.run(Call("all_to_all", out.dtype), 0, Operands(out, source, received=(40, 0, 8), sent=(2, 14, 0)))
    gathered, uneven = gpu.launched
    assert (gathered.same_part, list(gathered.output_offsets), gathered.input_offsets[:2]) == (
        1,
        [0, 16, 32, 48],
        [0, 16],
    )
    assert (uneven.same_part, list(uneven.output_offsets), list(uneven.input_offsets)) == (
        0,
        [0, 40, 40, 48],
        [0, 2, 16, 16],
    )
    assert (uneven.output.data, uneven.input.data, uneven.outcome) == (out.data_ptr(), source.data_ptr(), 0)


def test_a_fault_cannot_poison_a_broadcast_s_source(gpu, transport):
    for root in range(3):
        transport.run(Call("broadcast", torch.bfloat16, root=root), 16, Operands(half(8)))
    assert [(a.root, a.bytes, a.output_bytes) for a in gpu.launched] == [(0, 16, 16), (1, 16, 0), (2, 16, 16)]


def test_peers_reach_only_whole_aligned_vectors_of_exposed_memory(gpu, transport):
    def direct(call, output, source=None, **parts):
        sent = output if source is None else source
        transport.run(call, sent.nbytes, Operands(output, source, **parts))
        assert list(gpu.launched[-1].direct_at) in ([0] * 3, [sent.data_ptr() + offset for offset in OFFSETS])
        return any(gpu.launched[-1].direct_at)

    memory = half(96)
    exposed = transport.expose(memory, OFFSETS)
    assert direct(SUM, memory) and direct(SUM, memory[8:24])
    assert not any(direct(SUM, each) for each in (half(96), memory[1:9], memory[:9], memory[::2], memory[8:8]))
    assert not any(direct(SUM._replace(algorithm=name), memory) for name in ("one_shot", "ring", "nvls"))
    scatter = Call("reduce_scatter", torch.bfloat16)
    assert direct(scatter, half(8), memory[:24]) and not direct(scatter, memory[:8], half(24))
    swap = functools.partial(direct, Call("all_to_all", torch.bfloat16), half(24), memory[:24], received=(16,) * 3)
    assert swap(sent=(32, 0, 16)) and not swap(sent=(30, 2, 16))
    del memory, swap
    assert not exposed.alive and not transport._offsets


def barrier(transport):
    transport.run(Call("barrier"), 0, Operands())


def test_a_call_waits_for_the_last_one_that_ran_or_is_in_its_graph(gpu, transport):
    first, second, captured, forked, last = streams = [Mock() for _ in range(5)]
    gpu.capturing = [captured, forked]
    for gpu.stream in (first, second, second, captured, forked, last):
        barrier(transport)
    waited = [[call.args[0] for call in stream.wait_stream.call_args_list] for stream in streams]
    assert waited == [[], [first], [], [captured], [second]]


def test_a_captured_transport_is_kept_until_it_is_closed(gpu, transport, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", wait_for_replays := Mock())
    barrier(transport)
    assert not transports._captured
    gpu.capturing = [gpu.stream]
    barrier(transport)
    assert transports._captured == {transport}
    transport.close()
    assert not transports._captured and wait_for_replays.called


def absent(transport):
    """As a kernel reports it."""
    ctypes.c_int64.from_address(transport.context.report).value = faults.FAULTS["ABSENT"] << 16 | 0b100


@pytest.fixture
def comm(gpu, transport):
    """One whose last call fails, by the time that it has been waited for."""
    comm = wl.Communicator._local(transport, Mock(), Mock())
    gpu.stream.synchronize.side_effect = lambda: absent(transport)
    barrier(transport)
    return comm


def test_closing_waits_for_the_last_call_and_raises_its_fault_once(comm):
    with pytest.raises(wl.CommunicatorError, match="rank 2 did not join"), comm:
        comm.check()
    comm.close()
    with pytest.raises(RuntimeError, match="closed"):
        comm.check()


def test_a_clean_exit_from_the_block_hides_no_fault(comm):
    with pytest.raises(wl.CommunicatorError), comm:
        sys.exit(0)


def test_closing_does_not_repeat_a_fault(comm, transport):
    absent(transport)
    with comm, pytest.raises(wl.CommunicatorError):
        comm.check()


def test_closing_neither_hides_nor_delays_another_error(gpu, comm):
    with pytest.raises(KeyError), comm:
        raise KeyError
    gpu.stream.synchronize.assert_not_called()


ENDING = """
import contextlib, ctypes, torch
from unittest import mock
from warploom.comm import faults

def fail(rank, told):
    with mock.patch.object(torch, "zeros", return_value=torch.zeros(faults.REPORT_WORDS, dtype=torch.int64)):
        report = faults.FaultReport(rank, 1.0, told)
    ctypes.c_int64.from_address(report.address).value = faults.FAULTS["ABSENT"] << 16 | 4 << len(reports)
    reports.append(report)

reports, neighbours = [], set()
fail(0, neighbours), fail(1, neighbours)
with contextlib.suppress(faults.CommunicatorError):
    reports[0].check()
fail(0, None)
reports.clear()
print("saved", end="")
"""


def test_a_process_that_ends_with_a_fault_that_none_of_its_ranks_raised_fails():
    done = subprocess.run([sys.executable, "-c", ENDING], capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stdout) == (1, "saved")
    assert "CommunicatorError: rank 4 did not join" in done.stderr


def test_each_new_thread_gets_a_context_though_it_has_a_dead_one_s_ident(gpu, transport):
    for _ in range(5):
        thread = threading.Thread(target=barrier, args=(transport,))
        thread.start(), thread.join()
    assert gpu.adopt_thread.call_count == len(gpu.launched) == 5


def test_a_missing_kernel_under_on_miss_raise(monkeypatch, tmp_path):
    monkeypatch.setattr(settings, "on_miss", "raise")
    monkeypatch.setattr(settings, "cache", tmp_path)
    monkeypatch.setattr(driver, "adopt_thread", Mock())
    monkeypatch.setattr(driver, "load", lambda kernel, *_: driver.fetch(kernel))
    with pytest.raises(CacheMiss, match="making a communicator of as many ranks once"):
        transports.load(plan.every_launch(CONTEXT, ()), torch.device("cuda", 0))

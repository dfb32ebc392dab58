"""Sweeps a collective over sizes: on local ranks, or under torchrun on one rank a process and against NCCL."""

import contextlib
import gc
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import warploom
from warploom.bench import Refusal, progress, timing
from warploom.bench.collectives_case import Case, counts
from warploom.bench.collectives_report import PLACEMENTS, Location, Reading, Request, Row, Sweep
from warploom.bench.machine import why_no_kernels
from warploom.bench.record import OURS
from warploom.comm.api import Communicator, local_ranks
from warploom.comm.call import MAX_RANKS
from warploom.runtime.versions import dotted

RIVAL = "NCCL"
ROUNDS = 5
_TIMEOUT = timedelta(minutes=2)
_CALLS, _READING_BYTES = range(5, 201), 1 << 28  # enough calls in a reading to hide its start and end
_CHECK_BYTES = 1 << 30  # room for the temporaries of a check

Call = Callable[[], object]


class _Stock:
    """torch.distributed's own collectives, under a communicator's names."""

    def all_reduce(self, tensor: Tensor, op: str, algorithm: str) -> None:
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()))

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str) -> None:
        _reduce_scatter(output, input, getattr(dist.ReduceOp, op.upper()))

    all_gather = staticmethod(getattr(dist, "all_gather_single", dist.all_gather_into_tensor))
    all_to_all = staticmethod(dist.all_to_all_single)
    broadcast = staticmethod(dist.broadcast)


_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)  # renamed in torch 2.13


def _from_all_processes(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@dataclass
class _Ranks:
    """The ranks that this process drives. Nothing may wait for the GPU until each of them has been given its call."""

    comms: Sequence[Communicator]
    eager: bool

    def __post_init__(self) -> None:
        self.device = self.comms[0].device
        self._module = torch.get_device_module(self.device)
        self._streams = [comm.stream or self._module.Stream() for comm in self.comms]

    def _round(self, calls: Sequence[Call]) -> None:
        for stream, call in zip(self._streams, calls, strict=True):
            with self._module.stream(stream):
                call()

    def player(self, calls: Sequence[Call], times: int, eager: bool = False) -> Callable[[], float]:
        """Returns a function that has each rank make its call so many times, and returns the microseconds of one."""
        rounds = times
        if not (eager or self.eager):
            calls, rounds = [timing.capture(*pair, times).replay for pair in zip(calls, self._streams, strict=True)], 1

        def play() -> float:
            self._module.synchronize(self.device)
            start = time.perf_counter()
            if len(calls) == 1:  # or changing streams would count as the library's time
                self._round([lambda: [calls[0]() for _ in range(rounds)]])
            else:
                for _ in range(rounds):
                    self._round(calls)
            self._module.synchronize(self.device)
            elapsed = time.perf_counter() - start
            for comm in self.comms:
                comm.check()
            return elapsed * 1e6 / times

        return play


def _clock(play: Callable[[], float]) -> timing.Clock:
    def read() -> float:
        play()  # brings the processes into step
        return play()

    return read


def _measure(ranks: _Ranks, cases: list[Case], libraries: dict[str, Sequence[Any]], times: int, rounds: int) -> dict:
    """Each library's reading of one size and placement: the slowest process's time, and all ranks' wrong elements."""
    clocks, wrong = {}, {}
    for name, members in libraries.items():
        calls = [case.caller(member) for case, member in zip(cases, members, strict=True)]
        ranks.player(calls, 1, eager=True)()  # loads kernels and connects NCCL, which a capture cannot
        once = ranks.player(calls, 1)
        for case in cases:
            case.fill()
        once()
        wrong[name] = sum(case.count_wrong() for case in cases)
        clocks[name] = _clock(ranks.player(calls, times))
    for case in cases:  # sums of sums would overflow
        case.input.zero_()
        case.output.zero_()
    found = _from_all_processes((timing.medians(clocks, rounds), wrong))
    return {
        name: Reading(max(took[name] for took, _ in found), sum(errors[name] for _, errors in found))
        for name in libraries
    }


def _locate(comm: Communicator) -> Location:
    if comm.device.type != "cuda":
        return Location(comm.rank, os.getpid(), socket.gethostname(), 0, "0000:00:00", "CPU")
    gpu: Any = torch.cuda.get_device_properties(comm.device)
    bus = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}"
    return Location(comm.rank, os.getpid(), socket.gethostname(), comm.device.index, bus, gpu.name)


def _notes(request: Request, comm: Communicator, sharing: bool) -> list[str]:
    notes = []
    if comm.stream:
        notes.append("Each rank is a stream of one process: no byte crosses a link.")
    elif sharing:
        notes.append("Processes take turns on a GPU: the times mean nothing.")
    if comm.fallback:
        notes.append(f"warploom's kernels cannot run here, and it passes its calls to the group: {comm.fallback}")
    launch = "Eager calls" if request.eager else "CUDA graph replay"
    memory = "symmetric memory" if request.symmetric else "ordinary tensors"
    notes.append(f"{launch}, on {memory}. Times are medians, of the slowest rank.")
    if request.collective in ("all_reduce", "broadcast"):
        notes.append("Out of place is a copy, then the call.")
    elif request.collective == "all_to_all":
        notes.append("In place is a copy, then the call.")
    return notes


def _buffers(request: Request, comms: Sequence[Communicator], count: int) -> list[tuple[Tensor, Tensor]]:
    dtype, device = getattr(torch, request.dtype), comms[0].device
    if device.type == "cuda":
        needed = 2 * len(comms) * count * dtype.itemsize + min(_CHECK_BYTES, 64 * count)
        if needed > (free := min(_from_all_processes(torch.cuda.mem_get_info(device)[0]))):
            raise Refusal(f"--max-bytes needs {needed / 2**30:.1f} GiB of a GPU, but {free / 2**30:.1f} GiB is free")

    def make(comm: Communicator) -> Tensor:
        return comm.empty(count, dtype=dtype) if request.symmetric else torch.empty(count, dtype=dtype, device=device)

    return [(make(comm).zero_(), make(comm).zero_()) for comm in comms]


def sweep(request: Request, comms: Sequence[Communicator], *, sharing: bool) -> list[Sweep]:
    """Warploom's sweep on these ranks, and the default group's too if there is one."""
    first, world = comms[0], comms[0].size
    if request.algorithm != "auto" and request.algorithm not in first.algorithms:
        can = ", ".join(first.algorithms) or f"none ({first.fallback})"
        raise Refusal(f"--algorithm {request.algorithm} cannot run on these ranks, which have {can}")
    sizes = {counts(request, size, world): size for size in request.sizes() if counts(request, size, world)[0]}
    if not sizes:
        raise Refusal(f"--max-bytes {request.max_bytes} is too small for {request.collective} on {world} ranks")
    buffers = _buffers(request, comms, max(sizes)[0])
    locations = [location for some in _from_all_processes([_locate(comm) for comm in comms]) for location in some]
    notes = _notes(request, first, sharing)
    choice = [f"Algorithm: {request.algorithm}"] if request.collective == "all_reduce" else []
    sweeps = {OURS: Sweep(OURS, warploom.__version__, request, locations, sharing, notes + choice)}
    libraries: dict[str, Sequence[Any]] = {OURS: comms}
    if dist.is_initialized():
        release = dotted(torch.cuda.nccl.version()) if first.device.type == "cuda" else "absent (Gloo ran)"
        sweeps[RIVAL] = Sweep(RIVAL, release, request, locations, sharing, [n for n in notes if OURS not in n])
        libraries[RIVAL] = [_Stock()]

    ranks, taking_turns = _Ranks(comms, request.eager), sharing and len(comms) == 1
    for (whole, part), size in sizes.items():
        nbytes = whole * buffers[0][0].itemsize
        if first.rank == 0:
            progress(f"{request.collective}: {nbytes} bytes")
        times = request.iters or (1 if taking_turns else min(max(_READING_BYTES // nbytes, _CALLS[0]), _CALLS[-1]))
        readings = {}
        for place in PLACEMENTS:
            cases = [
                Case(request, comm.rank, world, pair, size, place == "in_place")
                for comm, pair in zip(comms, buffers, strict=True)
            ]
            readings[place] = _measure(ranks, cases, libraries, times, 1 if taking_turns else ROUNDS)
        for name, table in sweeps.items():
            table.rows.append(Row(nbytes, part, times, {place: readings[place][name] for place in PLACEMENTS}))
    return list(sweeps.values())


@contextlib.contextmanager
def _quiet_stdout() -> Iterator[None]:
    """Gloo and NCCL print from C, past `sys.stdout` and into the report."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _share_gpus(store: dist.Store, rank: int, world: int) -> bool:
    """Whether processes share a GPU. NCCL allows that only if it takes each for a node of its own."""
    host = socket.gethostname()
    store.set(f"place{rank}", f"{host} {torch.cuda.get_device_properties().uuid}")
    places = [store.get(f"place{each}").decode() for each in range(world)]
    if len(set(places)) == len(places):
        return False
    os.environ.update(NCCL_HOSTID=f"{host}-{rank}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
    if all(place.startswith(f"{host} ") for place in places):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return True


def _against_nccl(request: Request) -> list[Sweep]:
    store, rank, world = next(dist.rendezvous("env://", timeout=_TIMEOUT))
    sharing = _share_gpus(store, rank, world)  # first, since from torch 2.15 NCCL connects as the group is made
    dist.init_process_group("cpu:gloo,cuda:nccl", timeout=_TIMEOUT, store=store, rank=rank, world_size=world)
    with Communicator(timeout=_TIMEOUT) as comm:
        sweeps = sweep(request, [comm], sharing=sharing)
    gc.collect()  # NCCL cannot end while a graph that captured it is alive
    dist.destroy_process_group()
    return sweeps


def run(request: Request) -> list[Sweep]:
    processes = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
    if processes > 1 and request.ranks not in (None, processes):
        raise Refusal(f"--ranks is {request.ranks}, but torchrun started {processes}: there, each process is a rank")
    if processes > 1 and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    if reason := why_no_kernels():
        raise Refusal(f"timing collectives needs a Hopper GPU, or several under torchrun, but {reason}")
    if processes == 1:
        with contextlib.ExitStack() as stack:
            comms = [stack.enter_context(comm) for comm in local_ranks(request.ranks or MAX_RANKS)]
            return sweep(request, comms, sharing=True)
    with _quiet_stdout():
        return _against_nccl(request)

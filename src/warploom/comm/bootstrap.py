"""How processes map one another's memory, and what they do if they cannot. Every step is collective."""

import os
import socket
import uuid
from collections.abc import Callable
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from warploom.comm.call import ALGORITHMS, MAX_RANKS, REDUCIBLE, WITHOUT_NVLS, Call, Operands
from warploom.comm.kernels import plan
from warploom.comm.kernels.plan import CommContext
from warploom.comm.kernels.workspace import Workspace
from warploom.comm.transport import Transport, load
from warploom.runtime.cache import CacheMiss
from warploom.runtime.target import describe_gpu, unsupported
from warploom.torch_private.symmetric_memory import allocate, rendezvous

T = TypeVar("T")
SELF_TEST_SECONDS = 10.0
_ELEMENTS = 40_003  # of the self-test: several blocks, and a ragged end
_PERIOD = 29  # of its values, eight of which add up exactly in bf16
_BOOT = Path("/proc/sys/kernel/random/boot_id")


class Unavailable(RuntimeError):
    """Some rank failed at a step that all of them must take. Every rank raises it."""


class PeerInfo(NamedTuple):
    node: tuple[str, str]
    workspace_bytes: int
    fallback_reason: str | None
    gpu: str = ""
    sms: int = 0
    no_nvls: bool = False


class Mapping(NamedTuple):
    memory: torch.Tensor
    addresses: list[int]  # of each rank's, in this process
    multicast: int
    handle: object


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip().upper()


def peer_info(device: torch.device, workspace_bytes: int) -> PeerInfo:
    node = socket.gethostname(), _BOOT.read_text()
    if fallback_reason := unsupported(device):
        return PeerInfo(node, workspace_bytes, fallback_reason)
    if _setting("NCCL_P2P_DISABLE") not in ("", "0"):
        fallback_reason = "NCCL_P2P_DISABLE is set"
    elif _setting("NCCL_P2P_LEVEL") in ("LOC", "0"):
        fallback_reason = "NCCL_P2P_LEVEL forbids peer access"
    gpu, no_nvls = str(torch.cuda.get_device_properties(device).uuid), _setting("NCCL_NVLS_ENABLE") == "0"
    return PeerInfo(node, workspace_bytes, fallback_reason, gpu, describe_gpu(device.index).sms, no_nvls)


def fallback_reason(infos: list[PeerInfo]) -> str | None:
    """Why these ranks cannot use the kernels, if that is plain before trying."""
    for rank, info in enumerate(infos):
        if info.fallback_reason:
            return f"on rank {rank}, {info.fallback_reason}"
    if len(nodes := {info.node for info in infos}) > 1:
        return f"the ranks are on {len(nodes)} nodes"
    if not 2 <= len(infos) <= MAX_RANKS:
        return f"the kernels take 2 to {MAX_RANKS} ranks, and the group has {len(infos)}"
    return None


def _self_test(context: CommContext, memory: torch.Tensor, algorithms: tuple[str, ...]) -> None:
    """The real kernels on known data, since peer traffic can be broken in ways that no query shows.

    Raises RuntimeError, but only at the end, since the peers would wait for the remaining calls.
    """
    transport = Transport(context._replace(seconds=SELF_TEST_SECONDS), memory)
    trials = [(algorithm, dtype) for algorithm in algorithms for dtype in REDUCIBLE]
    places, ranks = torch.arange(_ELEMENTS, device="cpu"), torch.arange(context.workspace.ranks, device="cpu")
    data = [(places * (ranks[:, None] + 1) + trial) % _PERIOD for trial in range(len(trials))]
    tensors = [each[context.rank].to(dtype).to(memory.device) for each, (_, dtype) in zip(data, trials, strict=True)]
    for tensor, (algorithm, dtype) in zip(tensors, trials, strict=True):
        transport.run(Call("all_reduce", dtype, algorithm=algorithm), tensor.nbytes, Operands(tensor))
    sums = [tensor.cpu() for tensor in tensors]
    transport.report.check()
    for total, each, (algorithm, dtype) in zip(sums, data, trials, strict=True):
        if wrong := int((total != each.sum(0)).sum()):
            raise RuntimeError(f"{algorithm} got {wrong} of {_ELEMENTS} sums wrong in {dtype}")


class Bootstrap:
    def __init__(self, group: Any, device: torch.device) -> None:
        self.group, self.device, self.rank = group, device, group.rank()

    def exchange(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.group.size()
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):  # where NCCL puts its messages
            dist.all_gather_object(values, value, group=self.group)
        return values

    def together(self, what: str, step: Callable[[], T]) -> T:
        """A rank that went on alone would wait for one that had given up."""
        try:
            result, failure = step(), None
        except Exception as error:  # of any kind, since the steps use private API
            kind = CacheMiss if isinstance(error, CacheMiss) else Unavailable  # on_miss asks for an error, not NCCL
            failure = kind, str(error).partition("\n")[0] or type(error).__name__
        for rank, each in enumerate(self.exchange(failure)):
            if each:
                raise each[0](f"{what} failed on rank {rank}: {each[1]}")
        return result

    def map(self, nbytes: int) -> Mapping:
        sizes, tokens = zip(*self.exchange((nbytes, uuid.uuid4().hex)), strict=True)
        memory = self.together("allocating peer memory", lambda: allocate(max(1, *sizes), self.device))
        handle = self.together("mapping peer memory", lambda: rendezvous(memory, self.group, tokens[0]))
        return Mapping(memory, list(handle.buffer_ptrs), handle.multicast_ptr, handle)

    def empty(self, transport: Transport, nbytes: int) -> torch.Tensor:
        """A rank that has dropped its own tensor may yet access a peer's, so mappings go only when all have."""
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("between processes, comm.empty cannot be captured in a graph: allocate beforehand")
        held = zip(*self.exchange([exposed.alive for exposed, _ in transport.mappings]), strict=True)
        transport.mappings = list(compress(transport.mappings, map(any, held)))
        memory, addresses, _, handle = self.map(nbytes)
        offsets = [theirs[self.rank] - memory.data_ptr() for theirs in self.exchange(addresses)]
        transport.mappings.append((transport.expose(memory, offsets), handle))
        return memory[:nbytes]

    def connect(self, infos: list[PeerInfo], seconds: float) -> tuple[Transport, str | None]:
        """A transport that has passed its self-test, and why it lacks NVLS if it does. Raises Unavailable."""
        if len({info.gpu for info in infos}) < len(infos):
            os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
        workspace = Workspace(infos[0].workspace_bytes, len(infos))
        memory, addresses, multicast, _ = self.map(workspace.nbytes)
        sms = min(info.sms for info in infos)
        context = CommContext(workspace, sms, False, self.rank, seconds, tuple(addresses), multicast)
        no_nvls = None if all(self.exchange(multicast)) else "the GPUs have no multicast, which needs an NVSwitch"
        no_nvls = "NCCL_NVLS_ENABLE is 0" if any(info.no_nvls for info in infos) else no_nvls

        launches = plan.every_launch(context, WITHOUT_NVLS if no_nvls else ALGORITHMS)
        own_part = launches[self.rank :: len(infos)]  # the others' then come from the cache
        self.together("compiling", lambda: load(own_part, self.device))
        self.together("loading the kernels", lambda: load(launches, self.device))

        def prepare() -> None:
            workspace.prepare(memory)
            torch.cuda.current_stream().synchronize()

        def test(algorithms: tuple[str, ...]) -> None:
            self.together("preparing the workspace", prepare)
            self.together(f"the self-test of {', '.join(algorithms)}", lambda: _self_test(context, memory, algorithms))

        test(WITHOUT_NVLS)
        try:
            if not no_nvls:
                test(("nvls",))
        except Unavailable as error:
            no_nvls = str(error)
            self.together("preparing the workspace", prepare)
        return Transport(context, memory), no_nvls

"""A rank's peer-to-peer transport: it launches calls, knows which memory peers can address, and reports faults."""

import math
import threading
import weakref
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import torch

from warploom.comm import faults
from warploom.comm.call import MAX_RANKS, Call, Operands, Reduction
from warploom.comm.kernels import plan
from warploom.comm.kernels.plan import CONTIGUOUS, CommContext, Layouts, Strides
from warploom.runtime.cache import CacheMiss
from warploom.runtime.launch import MAX_CACHED_RUNNERS, allocate
from warploom.runtime.layout import VECTOR_BYTES
from warploom.runtime.plan import Launch
from warploom.runtime.settings import settings
from warploom.runtime.target import current_group
from warploom.torch_private import cuda

_OUTCOME = (2,), (1,), torch.float32
_ZEROS = [0] * MAX_RANKS
_STAGED = ("one_shot", "ring", "nvls")  # these go through the workspace by design
# A graph may be replayed after its communicator has been dropped, so only `close` frees one that was captured.
_captured: set["Transport"] = set()


def load(launches: Sequence[Launch], device: torch.device) -> None:
    """Loading a kernel waits for the whole context, so none may be left until a rank is waiting for its peers."""
    from warploom.runtime import driver

    def load_one(launch: Launch) -> None:
        driver.adopt_thread(device.index)
        driver.load(launch.kernel, launch.shared_bytes, device.index)

    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(load_one, launches))
    except CacheMiss as error:  # its advice, `warploom compile`, is for a model's kernels
        raise CacheMiss(
            f"the collectives' kernels are not in the cache ({settings.cache}), and on_miss is 'raise': fill it by "
            "making a communicator of as many ranks once, with on_miss='compile'"
        ) from error


def _is_fp32(parameter: torch.Tensor | None) -> bool:
    return parameter is not None and parameter.dtype == torch.float32


class Transport:
    def __init__(
        self,
        context: CommContext,
        memory: torch.Tensor,
        peer_streams: Sequence[torch.cuda.Stream] | None = None,
        notified: set[int] | None = None,
    ) -> None:
        """memory: what keeps the workspaces alive. Only a local rank has `peer_streams` and `notified`."""
        self.report = faults.FaultReport(context.rank, context.seconds, notified)
        self.context = context._replace(report=self.report.address)
        self.memory, self.index, self.peer_streams = memory, memory.device.index, peer_streams
        # For each `empty`: whether this rank still has its tensor, and the handle that keeps the peers' mapped here.
        self.mappings: list[tuple[weakref.finalize, object]] = []
        self._offsets: dict[int, Sequence[int]] = {}
        self._launchers: dict[Hashable, list[Any]] = {}
        self._lock = threading.Lock()
        self._count_blocks = lru_cache(MAX_CACHED_RUNNERS)(partial(plan.count_blocks, context=context))
        self._caller: tuple[threading.Thread, int, bool] | None = None  # not its ident, which the next thread may get
        self._last_stream: torch.cuda.Stream | None = None
        self._last_eager_stream: torch.cuda.Stream | None = None

    def expose(self, tensor: torch.Tensor, offsets: Sequence[int]) -> weakref.finalize:
        """Each peer reaches the tensor's storage at its address here plus that peer's offset, while it lives."""
        storage = tensor.untyped_storage()
        self._offsets[storage.data_ptr()] = offsets
        return weakref.finalize(storage, self._offsets.pop, storage.data_ptr(), None)

    def close(self) -> None:
        """Waits for the calls, and raises a fault unless it has been raised."""
        captured = self in _captured
        _captured.discard(self)
        if self.report.dismissed:
            return
        if captured:  # a replay may be on any stream
            torch.cuda.synchronize(self.index)
        elif self._last_eager_stream is not None:
            self._last_eager_stream.synchronize()
        self.report.check()

    def _direct_at(self, call: Call, tensor: torch.Tensor | None, parts: Sequence[int]) -> list[int]:
        """Peers read and write whole vectors, so every part must be made of them. An empty view has no address."""
        if tensor is None or not self._offsets or call.algorithm in _STAGED:
            return _ZEROS
        offsets, address = self._offsets.get(tensor.untyped_storage().data_ptr()), tensor.data_ptr()
        if not (offsets and address and tensor.is_contiguous()) or math.gcd(address, *parts) % VECTOR_BYTES:
            return _ZEROS
        return [address + offset for offset in offsets] + _ZEROS[len(offsets) :]

    def run(self, call: Call, nbytes: int, operands: Operands) -> Reduction | None:
        if cuda.current_device() != self.index:
            with torch.cuda.device(self.index):
                return self.run(call, nbytes, operands)
        output, source, residual, norm, received, sent = operands
        tensors: list[torch.Tensor | None] = [output, source, residual, None, None, None]
        centre, fp32, numbers, result = False, (False, False), (0.0, 0.0), None
        if norm is not None and output is not None:
            tensors[plan.Slot.NORMED :] = output.new_empty(output.shape), norm.weight, norm.bias
            centre, fp32, numbers = norm._centre, (_is_fp32(norm.weight), _is_fp32(norm.bias)), (norm.eps, norm.offset)
        words = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if call.collective == "all_reduce":
            result = Reduction(tensors[plan.Slot.NORMED], allocate(*_OUTCOME))
        # What a fault poisons, which is never a broadcast's source.
        is_source = call.collective == "broadcast" and call.root == self.context.rank
        written = 0 if output is None or is_source else output.nbytes
        direct_at = self._direct_at(call, output if source is None else source, sent or (written or nbytes,))
        words += result._outcome.data_ptr() if result else 0, nbytes, written, *direct_at
        for parts in (received, sent) if received else ():
            words += accumulate((*parts, *_ZEROS[len(parts) :]), initial=0)

        strides = tuple([None if t is None else CONTIGUOUS if t.is_contiguous() else Strides.of(t) for t in tensors])
        key = call, self._count_blocks(call, nbytes), strides, direct_at is not _ZEROS, centre, fp32
        stream = cuda.current_raw_stream(self.index)
        with self._lock:
            capturing = cuda.is_capturing()
            if self._caller != (caller := (threading.current_thread(), stream, capturing)):
                self._change_caller(capturing)
                self._caller = caller
            for launcher in self._launchers.get(key) or self._bind(key, words):
                launcher.run(words, numbers, stream)
        return result

    def _bind(self, key: Any, words: list[int]) -> list[Any]:
        from warploom.runtime import driver

        if len(self._launchers) == MAX_CACHED_RUNNERS:
            self._launchers.clear()
        launches = plan.launches(key[0], key[1], Layouts(*key[2:]), self.context)
        return self._launchers.setdefault(key, [driver.Launcher(launch, self.index, words) for launch in launches])

    def _change_caller(self, capturing: bool) -> None:
        """Calls share the workspace, so one on another stream goes after those before it."""
        from warploom.runtime import driver

        driver.adopt_thread(self.index)
        stream, last = torch.cuda.current_stream(), self._last_stream if capturing else self._last_eager_stream
        if self.peer_streams is not None:
            shared = not capturing and (stream in self.peer_streams or stream == torch.cuda.default_stream())
            if shared or not (self.context.shares_sms or current_group(self.index)):
                raise ValueError(
                    f"local rank {self.context.rank} was called on a stream that is not its own, where it could hold "
                    "up the peers that it waits for: call it under `with torch.cuda.stream(rank.stream)`"
                )
        if last is not None and last != stream:
            with torch.cuda.stream(last):
                same_graph = torch.cuda.is_current_stream_capturing() == capturing
            if same_graph:  # a capture neither waits for work outside it nor runs any
                stream.wait_stream(last)
        self._last_stream = stream
        if capturing:
            _captured.add(self)
            return
        self._last_eager_stream = stream
        if self.peer_streams is not None:
            self.memory.record_stream(stream)

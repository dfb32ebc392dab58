"""NCCL's stream rules, for a communicator: an asynchronous call runs beside the caller's stream until waited for."""

import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from warploom.comm.api import Communicator

_POLL_SECONDS = 1e-3

Tensors = list[Tensor]
Collective = Callable[[Communicator], object]


class CommStream:
    """A communicator, and a stream on the current device. The communicator orders calls from several streams itself."""

    def __init__(self, comm: Communicator) -> None:
        self.comm, self.device, self.on_gpu = comm, comm.device, comm.device.type == "cuda"
        self.module = torch.get_device_module(self.device)
        self.side = self.module.Stream(priority=-1)
        self._sync_work, self._open = _SyncWork(), True

    def run(self, call: Collective, results: Tensors, inputs: Tensors, asynchronous: bool) -> dist.Work:
        if not asynchronous:
            call(self.comm)
            return self._sync_work
        self.side.wait_stream(self.module.current_stream(self.device))
        with self.module.stream(self.side):
            call(self.comm)
        for tensor in results + inputs if self.on_gpu else ():
            tensor.record_stream(self.side)  # the caller may drop them, and the work, before the call has run
        return _AsyncWork(self, results)

    def check(self) -> None:
        if self._open:  # a result may be waited for after its group has been destroyed
            self.comm.check()

    def drain(self) -> None:
        if self.on_gpu:
            self.side.synchronize()
            torch.cuda.current_stream(self.device).synchronize()
        self.check()

    def close(self) -> None:
        self._open = False
        self.comm.close()


class _SyncWork(dist.Work):
    """A call on the caller's own stream needs no wait. NCCL gives None for it, which C++ cannot take from Python."""

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        return True


class _AsyncWork(dist.Work):
    """The last call on the side stream. Waiting for it holds back the current stream, not the host."""

    def __init__(self, stream: CommStream, results: Tensors) -> None:
        super().__init__()
        self._stream, self._results, self._end = stream, results, stream.module.Event()
        self._end.record(stream.side)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if timeout:  # as in NCCL, a timeout makes the host wait too
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise dist.DistBackendError(f"a collective did not finish in {timeout.total_seconds():g} s")
                time.sleep(_POLL_SECONDS)
        self.synchronize()
        self._stream.check()
        return True

    def synchronize(self) -> None:
        self._stream.module.current_stream(self._stream.device).wait_event(self._end)

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        ended = self._end.query()
        self._stream.check()
        return ended

    def result(self) -> Tensors:
        return self._results

    def get_future(self) -> torch.futures.Future:
        """Complete at once, as NCCL's is: it records the stream, and makes those of its consumers wait."""
        stream = self._stream
        future: torch.futures.Future = torch.futures.Future(devices=[stream.device] if stream.on_gpu else None)
        with stream.module.stream(stream.side):
            future.set_result(self._results)
        return future

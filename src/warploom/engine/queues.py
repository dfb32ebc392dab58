"""Where a step's work goes. On a GPU that is a stream, with events and pinned memory."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from warploom.runtime.capture import private_stream

SLOTS = 2  # steps in flight


class Queue:
    """Copies and programs run in order. On the CPU they also run at once, so there is nothing to wait for."""

    def adopt_thread(self) -> None:
        """Make it where the calling thread's work goes."""

    def follow_caller(self) -> None:
        """Put later work behind what has been done to the weights on the default or the current stream."""

    def warming_up(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def staging(self, words: int) -> Tensor:
        return torch.zeros(words, dtype=torch.int32, device="cpu")

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def run(self, program: Callable[[], object]) -> None:
        program()

    def mark(self, slot: int) -> None:
        """Remember this point of the queue."""

    def wait(self, slot: int) -> None:
        """Until all before the slot's last mark is done."""

    def beside(self) -> "Queue":
        """Another, whose programs only events order with this one's."""
        return Queue()

    def record(self) -> Any:
        """An event at this point of the queue."""

    def follow(self, event: Any) -> None:
        """Put later work behind it."""

    def has_passed(self, event: Any) -> bool:
        return True

    def pinned(self, size: int) -> Tensor:
        """So many bytes of host memory, which are freed with the tensor."""
        return torch.empty(size, dtype=torch.uint8, device="cpu")


class CudaQueue(Queue):
    """The stream that is given, or else one of its own in the current stream's green context.

    Nothing here waits for the whole device, which would spoil a capture on any other thread.
    """

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None = None) -> None:
        self.device, self.stream = device, stream or private_stream(device, self)
        self.events = [torch.cuda.Event() for _ in range(SLOTS)]

    def adopt_thread(self) -> None:
        from warploom.runtime import driver

        torch.cuda.set_stream(self.stream)
        driver.relax_thread(self.device.index)

    def _callers_streams(self) -> set[torch.cuda.Stream]:
        """Not one that is being captured, or the engine's steps would join that capture."""
        with torch.cuda.device(self.device):
            current = () if torch.cuda.is_current_stream_capturing() else (torch.cuda.current_stream(),)
            return {torch.cuda.default_stream(), *current}

    def follow_caller(self) -> None:
        for stream in self._callers_streams():
            self.stream.wait_stream(stream)

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """Plans are made for the current stream."""
        torch.cuda.current_stream(self.device).synchronize()
        self.follow_caller()
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            self.stream.synchronize()

    def staging(self, words: int) -> Tensor:
        return super().staging(words).pin_memory()

    def mark(self, slot: int) -> None:
        self.events[slot].record(self.stream)

    def wait(self, slot: int) -> None:
        self.events[slot].synchronize()

    def beside(self) -> Queue:
        return SideQueue(self.device)

    def record(self) -> torch.cuda.Event:
        return self.stream.record_event()

    def follow(self, event: torch.cuda.Event) -> None:
        self.stream.wait_event(event)

    def has_passed(self, event: torch.cuda.Event) -> bool:
        return event.query()

    def pinned(self, size: int) -> Tensor:
        """PyTorch would round the size up to a power of two, and never give the memory back."""
        from warploom.runtime import driver

        return torch.frombuffer(driver.pinned_bytes(self.device.index, size), dtype=torch.uint8)


class SideQueue(CudaQueue):
    """One that no thread adopts."""

    def run(self, program: Callable[[], object]) -> None:
        with torch.cuda.stream(self.stream):
            program()


class LocalQueue(CudaQueue):
    """A local rank's. Streams may share a copy engine's queue, where a download that waits for this rank's step would
    hold up the upload of a peer that the step waits for. So no download is queued until all ranks have launched.
    """

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None, barrier: Callable[[], object]) -> None:
        super().__init__(device, stream)
        self.barrier = barrier

    def follow_caller(self) -> None:
        """On the host: an event could queue in hardware behind a rank that waits for this one."""
        for stream in self._callers_streams():
            stream.synchronize()

    def copy(self, target: Tensor, source: Tensor) -> None:
        if target.is_cpu:
            self.barrier()
        super().copy(target, source)

"""Where graphs are captured and replayed. All of graphed's CUDA calls are here."""

import contextlib
import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from warploom.runtime.groups import borrow_stream

T = TypeVar("T")
_spare: dict[int, list[torch.cuda.Stream]] = {}  # by device. None is destroyed: PyTorch's allocator remembers them.


class Lane:
    """Graphs of one device or compute group. They share a pool, so their replays are kept in order across streams."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.last = device, torch.cuda.current_stream(device)
        self.stream = self.last.cuda_stream
        # Its own, since cuBLAS keeps a workspace for each stream, and other functions' graphs may run meanwhile.
        self.side = borrow_stream(self.last, self) or _own_stream(device.index, self)
        self.current_stream: Callable[[], int] = partial(torch._C._cuda_getCurrentRawStream, device.index)
        self.capturing: Callable[[], bool] = torch._C._cuda_isCurrentStreamCapturing
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.buffers: list[Tensor] = []

    def follow(self) -> None:
        """Move to the current stream, behind all earlier replays."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_stream(self.last)
        for buffer in self.buffers:
            buffer.record_stream(stream)
        self.last, self.stream = stream, stream.cuda_stream

    def finish(self) -> None:
        self.last.synchronize()

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        self.side.wait_stream(self.last)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self.side):
                yield
        finally:
            self.side.synchronize()

    def capture(self, program: Callable[[], T], buffers: list[Tensor]) -> tuple[Callable[[], None], T]:
        """The replay, and what the program returned.

        After a failure the lane must be dropped: torch 2.13 frees cuBLAS's workspace with any one of its graphs.
        """
        graph, pool = torch.cuda.CUDAGraph(), self.graphs[0].pool() if self.graphs else None
        with self._aside():
            program()  # libraries set up for each stream
            # The process's first graph gives the generator tensors that later ones write. Ours makes ordinary ones,
            # but another's may have made inference tensors.
            graph.register_generator_state(torch.cuda.default_generators[self.device.index])
            with _no_collection():
                with torch.inference_mode():
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    result = program()
                    graph.capture_end()
                except BaseException:
                    self._abandon(graph)
                    raise
            with torch.inference_mode():
                graph.replay()  # the first replay uploads the graph
        self.graphs.append(graph)
        self.buffers += buffers
        return super(torch.cuda.CUDAGraph, graph).replay, result  # without the Python wrapper

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """torch 2.11 takes its allocators and generator out of capture only after a capture that ends well.

        So the spoilt one is ended behind its back, and it is given an empty one to end.
        """
        from warploom.runtime import driver

        driver.restart_capture(self.side.cuda_stream)
        with warnings.catch_warnings(), contextlib.suppress(RuntimeError):  # later versions have tidied up already
            warnings.simplefilter("ignore")
            graph.capture_end()
        graph.reset()


def _own_stream(index: int, owner: Lane) -> torch.cuda.Stream:
    """`owner`'s alone while that lives, whereas torch.cuda.Stream deals out the same 32 in turn."""
    from warploom.runtime import driver

    spare = _spare.setdefault(index, [])
    try:
        stream = spare.pop()
    except IndexError:
        with torch.cuda.device(index):
            raw = driver.new_stream(index)
        stream = torch.cuda.ExternalStream(raw, index)
    weakref.finalize(owner, spare.append, stream)
    return stream


def open_lane(device: torch.device) -> Lane | None:
    """None where calls run plainly."""
    return Lane(device) if device.type == "cuda" else None


def inside_capture(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing some other graph would spoil the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()

"""Where graphs are replayed. All of graphed's CUDA calls are here."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from warploom.runtime.capture import Graph, GraphPool

T = TypeVar("T")


class Lane:
    """Graphs of one device or compute group. They share a pool, so their replays are kept in order across streams."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pool, self.last = device, GraphPool(device), torch.cuda.current_stream(device)
        self.stream = self.last.cuda_stream
        self.current_stream: Callable[[], int] = partial(torch._C._cuda_getCurrentRawStream, device.index)
        self.capturing: Callable[[], bool] = torch._C._cuda_isCurrentStreamCapturing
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

    def capture(self, program: Callable[[], T], buffers: list[Tensor], reads: Iterable[Tensor]) -> Graph[T]:
        self.buffers += buffers
        return self.pool.capture(program, reads=reads)


def open_lane(device: torch.device) -> Lane | None:
    """None where calls run plainly."""
    return Lane(device) if device.type == "cuda" else None


def inside_capture(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()

"""Where graphs are replayed. All of graphed's CUDA calls are here."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from warploom.runtime.capture import Graph, GraphPool
from warploom.torch_private import cuda

T = TypeVar("T")


class OrderedPool:
    """The graph pool of one device or green context. Its graphs share memory, so their replays are kept in order."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool, self._last = device, GraphPool(device), torch.cuda.current_stream(device)
        self._inputs: list[Tensor] = []
        self.stream = self._last.cuda_stream
        self.current_stream: Callable[[], int] = partial(cuda.current_raw_stream, device.index)
        self.capturing = cuda.is_capturing

    def follow(self) -> None:
        """Move to the current stream, behind all earlier replays."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_stream(self._last)
        for tensor in self._inputs:
            tensor.record_stream(stream)
        self._last, self.stream = stream, stream.cuda_stream

    def synchronize(self) -> None:
        self._last.synchronize()

    def capture(self, program: Callable[[], T], inputs: list[Tensor], reads: Iterable[Tensor]) -> Graph[T]:
        self._inputs += inputs
        return self._pool.capture(program, reads=reads)


def open_pool(device: torch.device) -> OrderedPool | None:
    """None where calls run eagerly."""
    return OrderedPool(device) if device.type == "cuda" else None

"""Where a step's work goes. All of the engine's CUDA calls are here."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

Programs = dict[Hashable, Callable[[], None]]
SLOTS = 2  # steps in flight


class Queue:
    """Copies and programs run in order. On the CPU they also run at once, so there is nothing to wait for."""

    def staging(self, words: int) -> Tensor:
        return torch.zeros(words, dtype=torch.int32, device="cpu")

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def run(self, program: Callable[[], None]) -> None:
        program()

    def mark(self, slot: int) -> None:
        """Remember this point of the queue."""

    def wait(self, slot: int) -> None:
        """Until all before the slot's last mark is done."""


class CudaQueue(Queue):
    """The default stream, which is the engine's thread's current one."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.default_stream(device)
        self.events = [torch.cuda.Event() for _ in range(SLOTS)]

    def staging(self, words: int) -> Tensor:
        return super().staging(words).pin_memory()

    def mark(self, slot: int) -> None:
        self.events[slot].record(self.stream)

    def wait(self, slot: int) -> None:
        self.events[slot].synchronize()

    def finish(self) -> None:
        """Wait for every stream, since the engine may be made on any."""
        torch.cuda.synchronize(self.device)

    def capture(self, programs: Programs) -> Programs:
        """No program keeps what it allocates, so all share one pool. The largest should come first."""
        replays: Programs = {}
        with torch.cuda.device(self.device):
            pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            for key, program in programs.items():
                program()  # loads its kernels
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                    program()
                graph.replay()  # the first replay uploads the graph
                replays[key] = graph.replay
        return replays

"""The one place that captures CUDA graphs for the engine, `generate` and `wl.graphed`."""

import contextlib
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

import torch
from torch import Tensor, UntypedStorage

from warploom.runtime.groups import borrow_stream
from warploom.runtime.launch import read_listeners

T = TypeVar("T")
lock = threading.RLock()  # PyTorch allows one capture at a time in a process
_spare: dict[int, list[torch.cuda.Stream]] = {}  # by device. None is destroyed: PyTorch's allocator remembers them.


def private_stream(device: torch.device, owner: object) -> torch.cuda.Stream:
    """A non-blocking stream of the current green context, if there is one.

    It is `owner`'s alone while that lives, whereas torch.cuda.Stream deals out the same 32 in turn.
    """
    from warploom.runtime import driver

    if stream := borrow_stream(torch.cuda.current_stream(device), owner):
        return stream
    spare = _spare.setdefault(device.index, [])
    try:
        stream = spare.pop()
    except IndexError:
        with torch.cuda.device(device):
            stream = torch.cuda.ExternalStream(driver.new_stream(device.index), device)
    weakref.finalize(owner, spare.append, stream)
    return stream


class Graph(Generic[T]):
    """`result` is what the program returned, which each replay writes anew."""

    def __init__(self, pool: "GraphPool", graph: torch.cuda.CUDAGraph, result: T, retained: set[UntypedStorage]):
        self.pool, self.result, self.retained = pool, result, retained
        self._launch = super(torch.cuda.CUDAGraph, graph).replay  # without the Python wrapper

    def replay(self) -> None:
        self._launch()


class GraphPool:
    """Graphs that share their memory, and so must not run at once. The largest should be captured first.

    They die together, and a pool whose capture has failed must be dropped: torch 2.13 frees cuBLAS's workspace with
    any one graph of a stream. For the same reason the stream is the pool's own, unless one is given.
    """

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None = None) -> None:
        self.device, self.stream = device, stream or private_stream(device, self)
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, program: Callable[[], T], *, reads: Iterable[Tensor] = (), warm_up: bool = True) -> Graph[T]:
        """The graph keeps alive the outside memory that warploom's launches read, and that of `reads`.

        warm_up: run the program first, which loads its kernels and sets libraries up for the stream.
        """
        from warploom.runtime import driver

        retained = {tensor.untyped_storage() for tensor in reads}
        with lock, torch.cuda.device(self.device), self._aside():
            if warm_up:
                program()
            if not self._graphs:  # nothing else returns a dead pool's memory, and a capture cannot free any
                torch.cuda.empty_cache()
            with launch_reads() as read, _no_collection():
                graph, result = self._record(program)
            self._graphs.append(graph)
            driver.upload_graph(graph.raw_cuda_graph_exec(), self.stream.cuda_stream)
        return Graph(self, graph, result, retained.union(read))

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """Waits for streams only: waiting for the device would spoil any other thread's capture."""
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            self.stream.synchronize()

    def _record(self, program: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        graph, pool = torch.cuda.CUDAGraph(), self._graphs[0].pool() if self._graphs else None
        # The process's first graph gives the generator tensors that later ones write. Ours makes ordinary ones, but
        # another's may have made inference tensors.
        with torch.inference_mode(False):
            graph.register_generator_state(torch.cuda.default_generators[self.device.index])
        with torch.inference_mode():
            graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = program()
            graph.capture_end()
        except BaseException:
            self._abandon(graph)
            raise
        return graph, result

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """torch 2.11 takes its allocators and generator out of capture only after a capture that ends well.

        So the spoilt one is ended behind its back, and it is given an empty one to end.
        """
        from warploom.runtime import driver

        driver.restart_capture(self.stream.cuda_stream)
        with warnings.catch_warnings(), contextlib.suppress(RuntimeError):  # later versions have tidied up already
            warnings.simplefilter("ignore")
            graph.capture_end()
        graph.reset()


@contextlib.contextmanager
def launch_reads() -> Iterator["weakref.WeakSet[UntypedStorage]"]:
    """What this thread hands to warploom's kernels. Intermediate results die, which leaves the outside memory."""
    read: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
    read_listeners[threading.get_ident()] = read.add
    try:
        yield read
    finally:
        del read_listeners[threading.get_ident()]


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

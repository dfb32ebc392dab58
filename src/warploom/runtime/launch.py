"""Running a plan on a call's tensors, and caching it for the next call that looks the same."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from warploom.runtime.arguments import Number
from warploom.runtime.layout import VECTOR_BYTES, Layout
from warploom.runtime.plan import Launch, Plan
from warploom.runtime.target import current_group, group_streams
from warploom.torch_private import cuda

MAX_CACHED_RUNNERS = 8192
PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter, type(None)})
allocate = cuda.empty_strided
# While this holds any, the last makes every launch in place of a Launcher: trace and debug modes.
detours: list[Callable[[Launch, int, list[int], tuple[float, ...], int], None]] = []

# By thread, who is told of the memory that a call hands to its kernels: a graph that is being captured.
read_listeners: dict[int, Callable[[torch.UntypedStorage], None]] = {}

on_references: set[int] = set()  # the threads whose calls run their references for now


class Runner:
    """A plan bound to a device and a thread. It keeps no tensor alive. A plain method is faster than __call__."""

    def __init__(self, plan: Plan, device: torch.device, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.plan, self.index, self.among_gpus = plan, device.index, cuda.device_count() != 1
        self.result = shape, Layout.dense(0, shape, dtype).strides, dtype
        self.takes_numbers = any(pair for launch in plan.launches for pair in launch.arguments.of_kind(Number))
        self.launchers: list[Any] | None = None

    def run(self, addresses: list[int], numbers: tuple[float, ...], out: torch.Tensor | None) -> torch.Tensor:
        if self.among_gpus and cuda.current_device() != self.index:
            with torch.cuda.device(self.index):
                return self.run(addresses, numbers, out)
        if out is None:
            out = allocate(*self.result)
        addresses.append(out.data_ptr())
        if self.plan.scratch_bytes:
            # Scratch lives for one call. PyTorch's allocator orders its reuse by stream and gives a graph that is
            # being captured its own pool, so no two streams or graphs can share it and none can outlive it.
            scratch = allocate((self.plan.scratch_bytes,), (1,), torch.uint8)
            addresses.append(scratch.data_ptr())
        stream = cuda.current_raw_stream(self.index)
        if detours:
            for launch in self.plan.launches:
                detours[-1](launch, self.index, addresses, numbers, stream)
            return out
        if self.launchers is None:
            self.launchers = self._bind(addresses)
        for launcher in self.launchers:
            launcher.run(addresses, numbers, stream)
        return out

    def _bind(self, addresses: list[int]) -> list[Any]:
        """Load every kernel before the first is launched, so that a failure leaves nothing half done."""
        from warploom.runtime import driver

        driver.adopt_thread(self.index)
        return [driver.Launcher(launch, self.index, addresses) for launch in self.plan.launches]


class RunnerCache(threading.local):
    """Runners by signature. Each thread has its own, so a warm call takes no lock and finds its context current."""

    def __init__(self) -> None:
        self.runners: dict[Hashable, Runner] = {}

    def add(self, key: Hashable, runner: Runner) -> Runner:
        if len(self.runners) == MAX_CACHED_RUNNERS:
            del self.runners[next(iter(self.runners))]
        self.runners[key] = runner
        return runner


def signature(tensors: Sequence[Any], key: list[Any]) -> list[int] | None:
    """Add to `key` all that a check or a plan may ask of these tensors and their stream, and return their addresses.

    Returns None if any is neither None nor a plain dense tensor whose memory holds its values.
    """
    addresses = []
    try:
        for tensor in tensors:
            if tensor is None:
                key.append(None)
                addresses.append(0)
            elif type(tensor) in PLAIN_TYPES and not tensor.is_neg():
                if not (address := tensor.data_ptr()) and tensor.numel() and not tensor.is_meta:
                    return None  # wrapped by torch.func.functionalize, or one of autograd's lazy zeros
                key += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), address % VECTOR_BYTES
                addresses.append(address)
            else:
                return None
    except RuntimeError:  # sparse, nested or wrapped by torch.func
        return None
    if read_listeners and (listener := read_listeners.get(threading.get_ident())):
        for tensor in tensors:
            if tensor is not None:
                listener(tensor.untyped_storage())
    if on_references and threading.get_ident() in on_references:
        key.append("reference")  # which no runner is cached under
    if group_streams and (group := current_group(next((t.get_device() for t in tensors if t is not None), -1))):
        key.append(group)
    return addresses

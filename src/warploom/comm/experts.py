"""Expert parallelism: `comm.moe`.

No rank asks the device where its tokens go. Every message has room for all of them, and the receiver turns another
rank's id into padding, which `wl.moe` skips. So sizes are fixed, the host never waits and nothing is dropped.
"""

import math
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor

from warploom.formats.packed import parts_of
from warploom.ops import gradients
from warploom.ops.dispatch import run
from warploom.ops.moe.api import MoeCall
from warploom.ops.moe.reference import unknown_ids
from warploom.runtime.checks import check_extent, whole
from warploom.runtime.integers import round_up
from warploom.runtime.launch import signature
from warploom.runtime.layout import VECTOR_BYTES
from warploom.runtime.precision import exact_dtype
from warploom.torch_private.tracing import refuse_tracers


class Rank(Protocol):
    rank: int
    size: int
    device: torch.device
    stream: torch.cuda.Stream | None

    def all_to_all(self, output: Tensor, input: Tensor) -> None: ...


_loaded: weakref.WeakKeyDictionary[Rank, set[Hashable]] = weakref.WeakKeyDictionary()
_loading = threading.Lock()


class _DispatchBuffer:
    """The layout of the message for each rank: `capacity` rows, each a token, its ids and its weights."""

    def __init__(self, call: MoeCall, ranks: int, capacity: int) -> None:
        x, top_k = call.x, call.ids.shape[-1]
        self.fields = (x.dtype, x.shape[-1]), (torch.int64, top_k), (exact_dtype(x.dtype), top_k)
        sizes = (round_up(dtype.itemsize * count, VECTOR_BYTES) for dtype, count in self.fields)
        *self.starts, pitch = accumulate(sizes, initial=0)
        self.rows = capacity, pitch
        # A tail that grows with the number of experts, so that ranks which disagree on it fail rather than go wrong.
        self.shape = ranks, capacity * pitch + (1 + call.down.shape[0]) * VECTOR_BYTES

    def split(self, messages: Tensor) -> list[Tensor]:
        rows = messages[:, : math.prod(self.rows)].unflatten(1, self.rows)
        places = zip(self.starts, self.fields, strict=True)
        return [rows[..., start : start + dtype.itemsize * count].view(dtype) for start, (dtype, count) in places]


def _dispatch_combine(call: MoeCall, comm: Rank, capacity: int, all_to_all: Callable[[Tensor, Tensor], Any]) -> Tensor:
    def exchange(sent: Tensor) -> Tensor:
        received = torch.empty_like(sent)
        all_to_all(received, sent)
        return received

    messages, count = _DispatchBuffer(call, comm.size, capacity), math.prod(call.x.shape[:-1])
    sent = call.x.new_empty(messages.shape, dtype=torch.uint8)
    fields = messages.split(sent)
    fields[1].fill_(-1)
    for field, own in zip(fields, (call.x, call.ids, call.weights), strict=True):
        field[:, :count].view(comm.size, *own.shape).copy_(own)
    x, ids, weights = messages.split(exchange(sent))
    first, end = comm.rank * call.down.shape[0], (comm.rank + 1) * call.down.shape[0]
    # On GPUs the last rank keeps the ids that no rank has, so that their tokens become NaN.
    foreign = ids < first if ids.is_cuda and comm.rank == comm.size - 1 else (ids < first) | (ids >= end)
    local = replace(call, x=x, ids=(ids - first).masked_fill_(foreign, -1), weights=weights)
    parts = run(local, local.tensors())
    return exchange(parts).sum(0)[:count].view(call.x.shape)  # in fp32


def _load_kernels(call: MoeCall, comm: Rank, capacity: int) -> None:
    """Loading waits for the whole GPU, where this rank's peers would be waiting for it. So the first call of each kind
    is tried alone beforehand, on a full load, which takes the same kernels as any rank's own."""
    own = call.x, call.ids, call.weights
    key = [*call.options(), capacity, *((tensor.dtype, tensor.shape[-1]) for tensor in own)]
    signature((*parts_of(call.gate_up), *parts_of(call.down)), key)
    with _loading:
        if tuple(key) not in (loaded := _loaded.setdefault(comm, set())):
            x, ids, weights = (tensor.new_zeros(capacity, tensor.shape[-1]) for tensor in own)
            _dispatch_combine(replace(call, x=x, ids=ids, weights=weights), comm, capacity, Tensor.copy_)
            loaded.add(tuple(key))


def parallel_moe(call: MoeCall, comm: Rank, capacity: int | None) -> Tensor:
    """The call has this rank's tokens and its shard of the experts."""
    call.check()
    call.check_limits()
    if call.x.device != comm.device and not (call.x.is_cpu and comm.stream is None):
        raise ValueError(f"x is on {call.x.device}, but the communicator is on {comm.device}")
    count = math.prod(call.x.shape[:-1])
    capacity = count if capacity is None else whole("capacity", capacity, 0)
    if count > capacity:
        raise ValueError(f"capacity is {capacity}, but x has {count} tokens")
    check_extent("capacity", comm.size * capacity * max(1, call.ids.shape[-1]), "ids over all the ranks")
    refuse_tracers("comm.moe", call.tensors())
    wanting = gradients.wanting_gradients(call.tensors())
    with torch.no_grad():
        if comm.stream is not None and not torch.cuda.is_current_stream_capturing():
            _load_kernels(call, comm, capacity)
        result = _dispatch_combine(call, comm, capacity, comm.all_to_all)
    if call.x.is_cpu:  # only now, so that raising leaves no peer waiting
        unknown_ids(call.ids, call.weights, comm.size * call.down.shape[0])
    return gradients.guard(result, wanting) if wanting else result

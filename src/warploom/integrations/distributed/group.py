"""A process group that gives a communicator the collectives that it serves, and an inner group all else.

Every rank must take the same way, so only what they share may decide: the device type, dtype, operation and sizes.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import Work
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.distributed_c10d import _abort_process_group, _world

from warploom.comm.api import Communicator
from warploom.comm.call import SUMMED
from warploom.integrations.distributed.streams import Lane, Tensors
from warploom.ops.gradients import announce_writes
from warploom.runtime.counters import fall_back

BACKEND = "warploom"
_KERNEL_DEVICE = "cuda"
_OPS = {dist.ReduceOp.SUM: "sum", dist.ReduceOp.AVG: "avg", dist.ReduceOp.MAX: "max", dist.ReduceOp.MIN: "min"}
_CPU = torch.device("cpu")


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _has_memory(tensor: Tensor) -> bool:
    """Sparse tensors, and subclasses such as the compiler's fake ones, need PyTorch's dispatcher."""
    return tensor.layout is torch.strided and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def _servable(tensor: Tensor) -> bool:
    return tensor.device.type == _KERNEL_DEVICE and _has_memory(tensor)


def _plain(value: Any) -> Any:
    """Tensors as a backend sees them: arrived, of no subclass, and unknown to autograd, so gradients pass them by."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, AsyncCollectiveTensor):
        value = value.trigger_wait()
    if isinstance(value, Tensor) and _has_memory(value):
        return value.data if type(value) is Tensor else value.data.as_subclass(Tensor)
    return value


def _count_writes(value: Any) -> None:
    """So that a backward pass that needs what a call has overwritten raises."""
    if isinstance(value, list):
        for item in value:
            _count_writes(item)
    elif isinstance(value, Tensor):
        announce_writes(value)


def _reduction(opts: Any, tensors: Sequence[Tensor]) -> str | None:
    return _OPS.get(opts.reduceOp.op) if all(tensor.dtype in SUMMED for tensor in tensors) else None


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _into(outputs: Tensors, fill: Callable[[Tensor], object]) -> None:
    """Has `fill` write one buffer, and deals that out."""
    sizes = [output.numel() for output in outputs]
    whole = outputs[0].new_empty(sum(sizes))
    fill(whole)
    for output, part in zip(outputs, whole.split(sizes), strict=True):
        output.copy_(part.view_as(output))


def _routed(options_type: type) -> Callable[[Callable[..., Work | None]], Callable[..., Any]]:
    """For a method that returns None to decline a call. The inner group's method of that name then takes it."""

    def decorate(serve: Callable[..., Work | None]) -> Callable[..., Any]:
        operands = serve.__code__.co_argcount - 2

        @functools.wraps(serve)
        def method(self: "RoutingGroup", *args: Any, **kwargs: Any) -> Any:
            given = (*args, *kwargs.values())
            full = given if len(given) > operands else (*given, options_type())
            # c10d's methods have short forms too, such as allreduce(tensor, op), which torch.distributed never uses.
            usual = len(full) == operands + 1 and isinstance(full[-1], options_type) and kwargs.keys() <= {"opts"}
            work = serve(self, *map(_plain, full)) if usual else None
            _count_writes(full[0])
            return getattr(self._inner, serve.__name__)(*args, **kwargs) if work is None else work

        return method

    return decorate


class RoutingGroup(dist.ProcessGroup):
    def __init__(self, inner: dist.ProcessGroup) -> None:
        super().__init__(inner.rank(), inner.size())  # type: ignore[call-arg]
        self._inner = inner
        self._lane: Lane | None = None
        self._name = self._description = ""
        self._coalescing = False
        # What is not overridden here, such as send or gather, goes straight to the inner group's backends.
        self.bound_device_id = inner.bound_device_id  # registering a backend binds it to this
        for device in inner._device_types:
            backend = inner._get_backend(device)
            kind = self.BackendType.GLOO if backend.name() == "gloo" else self.BackendType.NCCL  # or "nccl2"
            self._register_backend(device, kind, backend)
        self.bound_device_id = None  # or a device mesh would try to split this group
        self._set_default_backend(self.BackendType.__members__[inner.name().upper()])

    # c10d keeps a group's name in its backends, where it would replace the inner group's.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        self._inner._set_group_desc(description)

    def getBackendName(self) -> str:
        return BACKEND

    def get_group_store(self) -> dist.Store:
        return self._inner.get_group_store()

    def _connect(self, device: torch.device) -> Lane:
        timeout = self._inner._get_backend(_CPU).options._timeout
        torch.get_device_module(device).set_device(device)
        return Lane(Communicator(self._inner, timeout=timeout, device=device))

    def _lane_for(self, tensors: Sequence[Tensor]) -> Lane | None:
        if self._coalescing or self._inner.size() == 1 or not (tensors and all(map(_servable, tensors))):
            return None
        if self._lane is None:
            device = tensors[0].device
            if _capturing(device):
                raise RuntimeError(
                    "a warploom group sets up peer memory in its first CUDA collective, which cannot be captured in "
                    "a graph: run the collective once before the capture"
                )
            # On a thread of its own, the workspace escapes the caller's inference mode, default device and memory pool.
            with ThreadPoolExecutor(1) as thread:
                self._lane = thread.submit(self._connect, device).result()
        if reason := self._lane.comm.fallback:
            fall_back("process group", reason)
            return None
        return self._lane

    def _run(self, opts: Any, results: Tensors, inputs: Tensors, call: Callable[[Communicator], object]) -> Work | None:
        if (lane := self._lane_for(results + inputs)) is None:
            return None
        return lane.run(call, results, inputs, aside=opts.asyncOp)

    def _all_reduce(self, tensors: Tensors, opts: Any) -> Work | None:
        if (op := _reduction(opts, tensors)) is None:
            return None
        return self._run(opts, tensors, [], lambda comm: [comm.all_reduce(tensor, op) for tensor in tensors])

    def _all_gather(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        def gather(comm: Communicator) -> None:
            for output, input in zip(outputs, inputs, strict=True):
                comm.all_gather(output, input)

        return self._run(opts, outputs, inputs, gather)

    def _reduce_scatter(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        if (op := _reduction(opts, inputs)) is None:
            return None

        def scatter(comm: Communicator) -> None:
            for output, input in zip(outputs, inputs, strict=True):
                comm.reduce_scatter(output, input, op)

        return self._run(opts, outputs, inputs, scatter)

    def _even(self, single: Any, lists: Any) -> bool:
        """Whether these are one tensor, and one list with its like for each rank."""
        if not (isinstance(single, list) and len(single) == len(lists) == 1 and len(lists[0]) == self.size()):
            return False
        return all(part.numel() == single[0].numel() and part.dtype == single[0].dtype for part in lists[0])

    @_routed(c10d.AllreduceOptions)
    def allreduce(self, tensors: Tensors, opts: Any) -> Work | None:
        return self._all_reduce(tensors, opts) if isinstance(tensors, list) and len(tensors) == 1 else None

    @_routed(c10d.AllreduceCoalescedOptions)
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work | None:
        return self._all_reduce(tensors, opts)

    @_routed(c10d.BroadcastOptions)
    def broadcast(self, tensors: Tensors, opts: Any) -> Work | None:
        if len(tensors) != 1:
            return None
        return self._run(opts, tensors, [], lambda comm: comm.broadcast(tensors[0], opts.rootRank))

    @_routed(c10d.AllgatherOptions)
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        if not self._even(inputs, outputs):
            return None
        (parts,), (mine,) = outputs, inputs
        return self._run(opts, parts, inputs, lambda comm: _into(parts, lambda whole: comm.all_gather(whole, mine)))

    @_routed(c10d.ReduceScatterOptions)
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work | None:
        if not self._even(outputs, inputs) or (op := _reduction(opts, outputs)) is None:
            return None
        return self._run(opts, outputs, inputs[0], lambda comm: comm.reduce_scatter(outputs[0], _flat(inputs[0]), op))

    @_routed(c10d.AllToAllOptions)
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        if not len(outputs) == len(inputs) == self.size():
            return None
        sizes = [[tensor.numel() for tensor in tensors] for tensors in (outputs, inputs)]

        def exchange(comm: Communicator) -> None:
            _into(outputs, lambda whole: comm.all_to_all(whole, _flat(inputs), *sizes))

        return self._run(opts, outputs, inputs, exchange)

    @_routed(c10d.AllToAllOptions)
    def alltoall_base(self, output: Tensor, input: Tensor, taken: Any, given: Any, opts: Any) -> Work | None:
        splits = [list(map(operator.index, sizes)) for sizes in (taken, given)]  # Megatron's are NumPy arrays
        return self._run(opts, [output], [input], lambda comm: comm.all_to_all(output, input, *splits))

    @_routed(c10d.AllgatherOptions)
    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        return self._all_gather([output], [input], opts)

    @_routed(c10d.AllgatherOptions)
    def allgather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        return self._all_gather(outputs, inputs, opts)

    @_routed(c10d.ReduceScatterOptions)
    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        return self._reduce_scatter([output], [input], opts)

    @_routed(c10d.ReduceScatterOptions)
    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        return self._reduce_scatter(outputs, inputs, opts)

    # Their names from torch 2.13.
    all_to_all_single = alltoall_base
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced

    # Between these, calls belong to one launch of the backend's, and only its work object will be waited for.
    def _start_coalescing(self, device: torch.device) -> None:
        self._inner._start_coalescing(device)
        self._coalescing = True

    def _end_coalescing(self, device: torch.device) -> Work:
        self._coalescing = False
        return self._inner._end_coalescing(device)

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:  # type: ignore[override]
        """As NCCL's, it ends only when the current stream of every rank has got here. The hosts meet over Gloo."""
        if self._lane:
            self._lane.drain()
        elif torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        meeting = c10d.BarrierOptions()
        meeting.device = _CPU
        meeting.timeout = timeout or (opts or meeting).timeout
        return self._inner.barrier(meeting)

    def shutdown(self) -> None:
        try:
            if self._lane:
                self._lane.close()
        finally:
            self._release(dist.destroy_process_group)

    def abort(self) -> None:
        if self._lane:
            self._lane.abort()
        self._release(_abort_process_group)

    def _release(self, end: Callable[[dist.ProcessGroup], None]) -> None:
        self._lane = None
        if self._inner in _world.pg_map:
            end(self._inner)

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
from torch import Tensor
from torch.distributed import Work, distributed_c10d as options

from warploom.comm.api import Communicator
from warploom.comm.call import REDUCIBLE
from warploom.comm.checks import REDUCE_OPS
from warploom.integrations.distributed.streams import Collective, CommStream, Tensors
from warploom.ops.gradients import announce_writes
from warploom.runtime.counters import fall_back
from warploom.torch_private import c10d
from warploom.torch_private.cuda import capturing

BACKEND = "warploom"
_KERNEL_DEVICE = "cuda"
_CPU = torch.device("cpu")


def _has_memory(tensor: Tensor) -> bool:
    """Sparse tensors, and subclasses such as the compiler's fake ones, need PyTorch's dispatcher."""
    return tensor.layout is torch.strided and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def _servable(tensor: Tensor) -> bool:
    return tensor.device.type == _KERNEL_DEVICE and _has_memory(tensor)


def _plain(value: Any) -> Any:
    """Tensors as a backend sees them: arrived, of no subclass, and unknown to autograd, so gradients pass them by."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, c10d.AsyncCollectiveTensor):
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
    return REDUCE_OPS.get(opts.reduceOp.op) if all(tensor.dtype in REDUCIBLE for tensor in tensors) else None


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _into(outputs: Tensors, fill: Callable[[Tensor], object]) -> None:
    """Has `fill` write one buffer, and splits that among the outputs."""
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
            return self.delegate(serve.__name__, args, kwargs) if work is None else work

        return method

    return decorate


class RoutingGroup(c10d.WrappingGroup):
    _stream: CommStream | None = None

    def getBackendName(self) -> str:
        return BACKEND

    def _connect(self, device: torch.device) -> CommStream:
        timeout = c10d.timeout_of(c10d.backends(self._inner)[_CPU])
        torch.get_device_module(device).set_device(device)
        return CommStream(Communicator(self._inner, timeout=timeout, device=device))

    def _run(self, opts: Any, results: Tensors, inputs: Tensors, call: Collective) -> Work | None:
        tensors = results + inputs
        if self.coalescing or self._inner.size() == 1 or not (tensors and all(map(_servable, tensors))):
            return None
        if self._stream is None:
            if capturing(tensors[0]):
                raise RuntimeError(
                    "a warploom group sets up peer memory in its first CUDA collective, which cannot be captured in "
                    "a graph: run the collective once before the capture"
                )
            # On a thread of its own, the workspace escapes the caller's inference mode, default device and memory pool.
            with ThreadPoolExecutor(1) as thread:
                self._stream = thread.submit(self._connect, tensors[0].device).result()
        if reason := self._stream.comm.fallback:
            fall_back("process group", reason)
            return None
        return self._stream.run(call, results, inputs, asynchronous=opts.asyncOp)

    def _all_reduce(self, tensors: Tensors, opts: Any) -> Work | None:
        if (op := _reduction(opts, tensors)) is None:
            return None
        return self._run(opts, tensors, [], lambda comm: [comm.all_reduce(tensor, op) for tensor in tensors])

    def _all_gather(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        pairs = zip(outputs, inputs, strict=True)
        return self._run(opts, outputs, inputs, lambda comm: [comm.all_gather(*pair) for pair in pairs])

    def _reduce_scatter(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        if (op := _reduction(opts, inputs)) is None:
            return None
        pairs = zip(outputs, inputs, strict=True)
        return self._run(opts, outputs, inputs, lambda comm: [comm.reduce_scatter(*pair, op) for pair in pairs])

    def _even(self, single: Any, lists: Any) -> bool:
        """Whether these are one tensor, and one list with its like for each rank."""
        if not (isinstance(single, list) and len(single) == len(lists) == 1 and len(lists[0]) == self.size()):
            return False
        return all(part.numel() == single[0].numel() and part.dtype == single[0].dtype for part in lists[0])

    @_routed(options.AllreduceOptions)
    def allreduce(self, tensors: Tensors, opts: Any) -> Work | None:
        return self._all_reduce(tensors, opts) if isinstance(tensors, list) and len(tensors) == 1 else None

    @_routed(options.AllreduceCoalescedOptions)
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work | None:
        return self._all_reduce(tensors, opts)

    @_routed(options.BroadcastOptions)
    def broadcast(self, tensors: Tensors, opts: Any) -> Work | None:
        if len(tensors) != 1:
            return None
        return self._run(opts, tensors, [], lambda comm: comm.broadcast(tensors[0], opts.rootRank))

    @_routed(options.AllgatherOptions)
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        if not self._even(inputs, outputs):
            return None
        (parts,), (mine,) = outputs, inputs
        return self._run(opts, parts, inputs, lambda comm: _into(parts, lambda whole: comm.all_gather(whole, mine)))

    @_routed(options.ReduceScatterOptions)
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work | None:
        if not self._even(outputs, inputs) or (op := _reduction(opts, outputs)) is None:
            return None
        return self._run(opts, outputs, inputs[0], lambda comm: comm.reduce_scatter(outputs[0], _flat(inputs[0]), op))

    @_routed(options.AllToAllOptions)
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        if not len(outputs) == len(inputs) == self.size():
            return None
        sizes = [[tensor.numel() for tensor in tensors] for tensors in (outputs, inputs)]

        def exchange(comm: Communicator) -> None:
            _into(outputs, lambda whole: comm.all_to_all(whole, _flat(inputs), *sizes))

        return self._run(opts, outputs, inputs, exchange)

    @_routed(options.AllToAllOptions)
    def all_to_all_single(self, output: Tensor, input: Tensor, taken: Any, given: Any, opts: Any) -> Work | None:
        splits = [list(map(operator.index, sizes)) for sizes in (taken, given)]  # Megatron's are NumPy arrays
        return self._run(opts, [output], [input], lambda comm: comm.all_to_all(output, input, *splits))

    @_routed(options.AllgatherOptions)
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        return self._all_gather([output], [input], opts)

    @_routed(options.AllgatherOptions)
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        return self._all_gather(outputs, inputs, opts)

    @_routed(options.ReduceScatterOptions)
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        return self._reduce_scatter([output], [input], opts)

    @_routed(options.ReduceScatterOptions)
    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        return self._reduce_scatter(outputs, inputs, opts)

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:  # type: ignore[override]
        """As NCCL's, it ends only when the current stream of every rank has got here. The hosts use Gloo."""
        if self._stream:
            self._stream.drain()
        elif torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        on_host = options.BarrierOptions()
        on_host.device = _CPU
        on_host.timeout = timeout or (opts or on_host).timeout
        return self._inner.barrier(on_host)

    def shutdown(self) -> None:
        stream, self._stream = self._stream, None
        try:
            if stream:
                stream.close()
        finally:
            super().shutdown()

    def abort(self) -> None:
        if self._stream:
            self._stream.comm._dismiss_faults()
            self._stream.close()
        self._stream = None
        super().abort()

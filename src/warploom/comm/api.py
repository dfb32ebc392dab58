"""`wl.Communicator` and `wl.local_ranks`."""

import operator
from bisect import bisect_left
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

from warploom.comm import bootstrap, checks, local, tuning
from warploom.comm.call import ALGORITHMS, MAX_RANKS, OVERFLOWS, REDUCIBLE, WITHOUT_NVLS, Call, Operands, Reduction
from warploom.comm.checks import ANY_DTYPE
from warploom.comm.experts import parallel_moe
from warploom.comm.kernels.workspace import DEFAULT_BYTES, MAX_BYTES, MIN_BYTES, Workspace
from warploom.comm.reference import GroupFallback
from warploom.comm.transport import Transport
from warploom.formats.api import QuantizedWeight, unwrap
from warploom.ops import gradients
from warploom.ops.aliasing import check_distinct_elements
from warploom.ops.moe.api import MoeCall
from warploom.ops.moe.gate import Gate
from warploom.ops.norm.api import Norm
from warploom.runtime.checks import check_shape, choice, timeout_seconds, whole
from warploom.runtime.counters import counters, fall_back
from warploom.runtime.target import checked_device, hopper_gpu
from warploom.torch_private.c10d import unwrapped
from warploom.torch_private.tracing import refuse_tracers

Timeout = float | timedelta
Op = str | dist.ReduceOp | dist.ReduceOp.RedOpType
Device = torch.device | str | int | None
_ALIGNMENT = 512
_untraced = torch.compiler.disable(reason="a communicator's calls cannot be traced: use torch.distributed's")


def _workspace_bytes(value: Any) -> int:
    return whole("workspace_bytes", value, MIN_BYTES, MAX_BYTES + 1) // _ALIGNMENT * _ALIGNMENT


class Communicator:
    """Collectives among the ranks of a torch.distributed group. Every rank makes it, and then the same calls in order.

    Calls go on the current stream, do not wait on the host, and can be captured in a CUDA graph.

    group: by default, the world. Where the kernels cannot run on it, calls go through it, and `.fallback` says why.
    timeout: seconds that a rank waits for another, before all of them fail with an error that names it.
    workspace_bytes: all the GPU memory that a rank holds, 1 MiB to 4 GiB. Larger messages go through in pieces.
    device: by default the current GPU, or the CPU if there is none.
    """

    rank: int
    size: int
    device: torch.device
    stream: torch.cuda.Stream | None = None  # a local rank's own
    fallback: str | None = None  # why calls go through the group rather than the kernels, if they do
    algorithms: tuple[str, ...] = ()  # of all-reduce, that can run here

    _transport: Transport | None = None
    _group: GroupFallback | None = None
    _bootstrap: bootstrap.Bootstrap | local.LocalBootstrap
    _ranges: list[tuning.Ranges]  # for a call that NVLS cannot serve, and for one that it can
    _no_nvls: str | None = None
    _closed = False

    def __init__(
        self,
        group: Any = None,
        *,
        timeout: Timeout = 120.0,
        workspace_bytes: int = DEFAULT_BYTES,
        device: Device = None,
    ) -> None:
        self._seconds, workspace_bytes = timeout_seconds(timeout), _workspace_bytes(workspace_bytes)
        if group is None and not dist.is_initialized():
            raise ValueError(
                "group is None, but torch.distributed has no default group: start the ranks with torchrun and call "
                "init_process_group, or use wl.local_ranks for ranks on one GPU"
            )
        group = dist.group.WORLD if group is None else group
        if not isinstance(group := unwrapped(group), dist.ProcessGroup):
            raise TypeError(f"group must be a process group that this rank is in, not {group!r}")
        self.rank, self.size, self.device = group.rank(), group.size(), checked_device(device)
        self._bootstrap = bootstrap.Bootstrap(group, self.device)
        self._group = GroupFallback(group, self._seconds, workspace_bytes)
        infos = self._bootstrap.exchange(bootstrap.peer_info(self.device, workspace_bytes))
        if len(sizes := {info.workspace_bytes for info in infos}) > 1:
            raise ValueError(f"workspace_bytes must be the same on every rank, but they gave {sorted(sizes)}")
        self.fallback = bootstrap.fallback_reason(infos)
        if self.fallback:
            return
        try:
            with torch.cuda.device(self.device):
                self._transport, self._no_nvls = self._bootstrap.connect(infos, self._seconds)
        except bootstrap.Unavailable as error:
            self.fallback = str(error)
            return
        self.algorithms = WITHOUT_NVLS if self._no_nvls else ALGORITHMS
        gpu, choices = torch.cuda.get_device_name(self.device), (WITHOUT_NVLS, self.algorithms)
        # From one rank, since ranks that rounded differently would run different kernels.
        predicted = [tuning.predicted(gpu, self.size, names) for names in choices if self.rank == 0]
        self._ranges = self._bootstrap.exchange(predicted)[0]

    @classmethod
    def _local(cls, transport: Transport, stream: torch.cuda.Stream, peers: local.LocalBootstrap) -> Self:
        self, context = object.__new__(cls), transport.context
        self._transport, self._bootstrap, self.stream = transport, peers, stream
        self.rank, self.size, self.device = context.rank, context.workspace.ranks, stream.device
        self._seconds = context.seconds
        self.algorithms, self._no_nvls = local.ALGORITHMS, "ranks on one GPU have no multicast"
        self._ranges = [tuning.on_one_gpu(self.size)] * 2
        return self

    def __repr__(self) -> str:
        how = f"fallback={self.fallback!r}" if self.fallback else f"algorithms={self.algorithms}"
        why = f", no NVLS because {self._no_nvls}" if self._no_nvls else ""
        return f"<Communicator rank {self.rank} of {self.size} on {self.device}, {how}{why}>"

    @_untraced
    def empty(self, *shape: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A tensor in symmetric memory, which peers access with no staging copy. Between processes, all ranks call."""
        self._check()
        like = torch.empty(*shape, dtype=dtype, device="meta")
        if self._transport is None:
            return torch.empty_like(like, device=self.device)
        with torch.cuda.device(self.device):
            return self._bootstrap.empty(self._transport, like.nbytes).view(like.dtype).view(like.shape)

    @_untraced
    def all_reduce(
        self,
        tensor: torch.Tensor,
        op: Op = "sum",
        *,
        algorithm: str = "auto",
        residual: torch.Tensor | None = None,
        norm: Norm | None = None,
        overflow: str = "inf",
    ) -> Reduction:
        """Replace `tensor` with its reduction over the ranks, plus `residual`. Every rank gets the same bits.

        op: "sum", "avg", "max" or "min", in fp32.
        algorithm: "auto", or one of `self.algorithms`.
        residual: of the tensor's shape and dtype, added to the rounded reduction and left as it was.
        norm: applied to the result, in the same kernel, to give `.normed`.
        overflow: a result that is too large becomes "inf", or is made to "saturate" at the largest finite value; or
            the ranks "scale" the whole result, by a power of two that makes it fit.
        """
        self._check_result("tensor", tensor, REDUCIBLE)
        op, overflow, width = checks.reduce_op(op), choice("overflow", overflow, OVERFLOWS), 0
        if overflow != "inf" and op in ("max", "min"):
            raise ValueError(f"overflow is {overflow!r}, but op={op!r} cannot overflow")
        if residual is not None:
            checks.operand("residual", residual, (tensor.dtype,), tensor.device, "tensor")
            check_shape("residual", residual, tensor.shape, "the tensor's")
            checks.apart("residual", residual, "tensor", tensor)
        if norm is not None:
            width = checks.norm_width(norm, tensor)
        chosen = self._algorithm(algorithm, tensor, nvls_serves=op == "sum" and overflow != "scale")
        call = Call("all_reduce", tensor.dtype, op, chosen, overflow, residual is not None, width=width)
        return self._run(call, tensor.nbytes, Operands(tensor, None, residual, norm))

    @_untraced
    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: Op = "sum") -> None:
        """`input` is a part for each rank, end to end. `output` gets the reduction by `op` of this rank's parts."""
        self._check_pair(output, input, REDUCIBLE)
        checks.part_of("output", output, "input", input, self.rank, self.size)
        self._run(Call("reduce_scatter", input.dtype, checks.reduce_op(op)), input.nbytes, Operands(output, input))

    @_untraced
    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        """`output` gets every rank's `input`, end to end."""
        self._check_pair(output, input, ANY_DTYPE)
        checks.part_of("input", input, "output", output, self.rank, self.size)
        operands = Operands(output, input, received=(input.nbytes,) * self.size, sent=(input.nbytes,))
        self._run(Call("all_gather", input.dtype), input.nbytes, operands)

    @_untraced
    def all_to_all(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_split_sizes: Sequence[int] | None = None,
        input_split_sizes: Sequence[int] | None = None,
    ) -> None:
        """Send each rank its rows of `input`, and put theirs in `output`. The splits count rows; by default, equal."""
        self._check_pair(output, input, ANY_DTYPE)
        checks.apart("input", input, "output", output)
        received = checks.split_bytes("output_split_sizes", output_split_sizes, "output", output, self.size)
        sent = checks.split_bytes("input_split_sizes", input_split_sizes, "input", input, self.size)
        self._run(Call("all_to_all", input.dtype), 0, Operands(output, input, received=received, sent=sent))

    @_untraced
    def broadcast(self, tensor: torch.Tensor, src: int = 0) -> None:
        """Replace `tensor` with that of rank `src` of this communicator."""
        self._check_result("tensor", tensor, ANY_DTYPE)
        call = Call("broadcast", tensor.dtype, root=whole("src", src, 0, self.size))
        self._run(call, tensor.nbytes, Operands(tensor))

    @_untraced
    def barrier(self) -> None:
        """Later work on this stream waits for every rank's earlier work. The host does not wait."""
        self._run(Call("barrier"), 0, Operands())

    @_untraced
    def moe(
        self,
        x: torch.Tensor,
        gate_up: torch.Tensor | QuantizedWeight,
        down: torch.Tensor | QuantizedWeight,
        ids: torch.Tensor,
        weights: torch.Tensor,
        *,
        activation: str = "silu",
        capacity: int | None = None,
    ) -> torch.Tensor:
        """`wl.moe` of this rank's tokens over every rank's experts. Each holds as many, and ids count on by rank.

        x, gate_up, down, ids, weights, activation: as for `wl.moe`, with this rank's shard of the experts.
        capacity: at least any rank's number of tokens, and the same on all. By default, this rank's number.
        """
        self._check()
        call = MoeCall(
            x, None, Gate(activation), unwrap(gate_up), unwrap(down), None, None, None, None, None, ids, weights
        )
        return parallel_moe(call, self, capacity)

    @_untraced
    def check(self) -> None:
        """Raise CommunicatorError if a call has failed, as the next call would. It does not wait for running calls."""
        self._check()

    def close(self) -> None:
        """Wait for the calls, free the workspace, and raise CommunicatorError for a fault that nothing has raised.

        Graphs that captured this communicator's calls must not be replayed afterwards.
        """
        try:
            if self._transport:
                self._transport.close()
        finally:
            self._transport, self._group, self._closed = None, None, True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception | KeyboardInterrupt):
            self._dismiss_faults()
        self.close()

    def _dismiss_faults(self) -> None:
        """After another error, which a fault would only hide: neither closing nor exiting then waits or raises."""
        if self._transport:
            self._transport.report.dismiss()

    def _check(self) -> None:
        if self._transport:
            self._transport.report.check()
        if self._group:
            self._group.check()
        if self._closed:
            raise RuntimeError("the communicator is closed")

    def _choose(self, nbytes: int, nvls_serves: bool = True) -> str:
        ranges = self._ranges[nvls_serves]
        return ranges[bisect_left(ranges, nbytes, key=operator.itemgetter(0))][1]

    def _algorithm(self, name: Any, tensor: torch.Tensor, nvls_serves: bool) -> str | None:
        """None where the group does the work, in its own way."""
        choice("algorithm", name, ("auto", *ALGORITHMS))
        if self._transport is None or not tensor.is_cuda:
            return None
        if name == "auto":
            return self._choose(tensor.nbytes, nvls_serves)
        if name == "nvls" and (why := self._no_nvls or (not nvls_serves and "it takes only op='sum', unscaled")):
            raise ValueError(f"algorithm is 'nvls', which cannot run here: {why}")
        return name

    def _check_result(self, name: str, tensor: Any, dtypes: Any) -> None:
        checks.operand(name, tensor, dtypes)
        if not tensor.is_contiguous():
            check_distinct_elements(name, tensor)
        if tensor.device != self.device and not (tensor.is_cpu and self.stream is None):
            raise ValueError(f"{name} is on {tensor.device}, but the communicator is on {self.device}")
        if tensor.requires_grad and torch.is_grad_enabled():
            gradients.check_writable(tensor, name)

    def _check_pair(self, output: Any, input: Any, dtypes: Any) -> None:
        self._check_result("output", output, dtypes)
        checks.operand("input", input, (output.dtype,), output.device, "output")

    def _run(self, call: Call, nbytes: int, operands: Operands) -> Any:
        self._check()
        output, norm = operands.output, operands.norm
        read = (*operands[:3], *((norm.weight, norm.bias) if norm else ()))
        refuse_tracers("a communicator's calls", read)
        device = self.device if output is None else output.device
        if self._transport and device.type == "cuda":
            result = self._transport.run(call, nbytes, operands)
            counters.collectives += 1
        else:
            assert self._group
            if device.type == "cuda" and self.size > 1:
                fall_back(call.collective, str(self.fallback))
            result = self._group.run(call, nbytes, operands, device)
        if output is None:
            return result
        gradients.announce_writes(output)
        if wanting := gradients.wanting_gradients(read):
            if result and result.normed is not None:
                result.normed = gradients.guard(result.normed, wanting)
            gradients.guard_in_place(output, wanting)  # the output too, or a gradient of it alone would vanish
        return result


def local_ranks(
    n: int,
    *,
    sms: int | None = None,
    timeout: Timeout = 30.0,
    workspace_bytes: int = DEFAULT_BYTES,
    device: Device = None,
) -> list[Communicator]:
    """`n` communicators on one GPU, which run the same kernels as those on many. Call each under its own `.stream`.

    sms: give each rank so many SMs of its own, as `compute_groups` does. By default they share the whole GPU.
    timeout, workspace_bytes, device: as for `Communicator`.
    """
    workspace = Workspace(_workspace_bytes(workspace_bytes), whole("n", n, 2, MAX_RANKS + 1))
    seconds, sms = timeout_seconds(timeout), None if sms is None else whole("sms", sms, 1)
    gpu, peers = hopper_gpu(device, "local ranks"), local.LocalBootstrap()
    with torch.cuda.device(gpu):
        return [Communicator._local(*rank, peers) for rank in local.connect(workspace, sms, seconds, gpu)]

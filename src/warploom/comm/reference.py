"""The meaning of each collective, over a process group's own calls: for CPUs, and GPUs with no kernels."""

import contextlib
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from warploom.comm import faults
from warploom.comm.call import Call, Operands, Reduction
from warploom.ops.norm.api import normalise
from warploom.torch_private.c10d import device_types

_TAG = 0x776C  # keeps the handshake apart from the caller's own messages
_TICK = 0.01  # seconds. Gloo rounds a timeout down to milliseconds, and takes 0 for its default
_ROOM = 1 - 2**-6  # of the largest value, less what roundings can add
_MAGNITUDE = 0x7FFFFFFF


def _ordered(bits: torch.Tensor) -> torch.Tensor:
    """Between fp32's bits and integers in the same order, either way."""
    return torch.where(bits < 0, bits ^ _MAGNITUDE, bits)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view if the tensor is contiguous, and otherwise a copy."""
    flat = tensor.contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _amax(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.abs().nan_to_num(0, 0).max() if tensor.numel() else tensor.new_zeros(())).float()


class GroupFallback:
    def __init__(self, group: Any, seconds: float, piece_bytes: int) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.seconds, self.piece = seconds, piece_bytes // torch.float32.itemsize
        self.headroom = 2.0 ** -self.size.bit_length()  # for every rank's term and a residual
        self._fault: str | None = None

    def check(self) -> None:
        if self._fault:
            raise faults.error(self._fault)

    def run(self, call: Call, nbytes: int, operands: Operands, device: torch.device) -> Reduction | None:
        if device.type == "cpu":
            self._handshake(call, nbytes, operands)
        output, source = operands.output, operands.input
        if output is None:
            if device.type != "cpu":
                dist.all_reduce(torch.zeros(1, device=device), group=self.group)
            return None
        # The kernels write an inference tensor in any mode.
        with torch.inference_mode() if output.is_inference() else torch.no_grad():
            if call.collective == "all_reduce":
                return self._all_reduce(call, output, operands)
            if call.collective == "reduce_scatter" and source is not None:
                output.copy_(self._reduce(source.reshape(self.size, output.numel()), call.op).view(output.shape))
            else:
                self._move(call, output, operands)
        return None

    def _handshake(self, call: Call, nbytes: int, operands: Operands) -> None:
        """As between the kernels. On a GPU it would make the host wait, so there the group's rules hold."""
        if torch.device("cpu") not in device_types(self.group):
            raise ValueError(
                f"{call.collective} was called on the CPU, but the group has no backend for it: move the tensors to "
                "the GPU, or make the group with 'cpu:gloo,cuda:nccl'"
            )
        sizes = (*operands.sent, *operands.received) if call.collective == "all_to_all" else (nbytes,) * 2 * self.size
        # Of one length whatever the call, since Gloo aborts on a message that is longer than expected.
        messages = torch.zeros(self.size, 1 + 2 * self.size, dtype=torch.int64, device="cpu")
        messages[self.rank] = torch.tensor([call.code(), *sizes], device="cpu")
        peers = [peer for peer in range(self.size) if peer != self.rank]
        self._swap(messages, peers)
        rows = messages.tolist()
        for reader in (self.rank, *peers):
            for sender, (code, *counts) in enumerate(rows):
                mine, theirs = (rows[reader][0], rows[reader][1 + self.size + sender]), (code, counts[reader])
                if mine != theirs:
                    self._fault = faults.disagreement(reader, mine, sender, theirs)
                    self.check()

    def _swap(self, messages: torch.Tensor, peers: list[int]) -> None:
        """It tries every peer before it blames any, since one that has hung up may only have been first to notice."""
        deadline, works = time.monotonic() + self.seconds, []
        failures: dict[int, tuple[bool, RuntimeError]] = {}  # and whether each came only at the deadline

        @contextlib.contextmanager
        def noting(peer: int) -> Iterator[None]:
            try:
                yield
            except RuntimeError as error:
                failures.setdefault(peer, (time.monotonic() > deadline - _TICK, error))

        for peer in peers:
            with noting(peer):
                works += [(peer, self.group.recv([messages[peer]], peer, _TAG))]
                works += [(peer, self.group.send([messages[self.rank]], peer, _TAG))]
        for peer, work in works:
            with noting(peer):
                if peer not in failures:
                    work.wait(timedelta(seconds=max(deadline - time.monotonic(), _TICK)))
        if not failures:
            return
        silent = [peer for peer in peers if peer in failures and failures[peer][0]]
        gone = sorted(failures.keys() - silent)
        causes = [faults.absence(silent, self.seconds)] if silent else []
        causes += [f"{faults.named(gone)} hung up: dead, finished, or tired of waiting"] if gone else []
        self._fault = "; ".join(causes)
        raise faults.error(self._fault) from failures[(silent or gone)[0]][1]

    def _reduce(self, parts: torch.Tensor, op: str) -> torch.Tensor:
        """Gives fp64. With a row for each rank this is a reduce-scatter, and with one row an all-reduce."""
        if extreme := op in ("max", "min"):  # as integers, since a group's own may drop a NaN
            wide = parts.float()
            wide = _ordered(torch.where(wide.isnan(), torch.nan, wide if op == "max" else -wide).view(torch.int32))
        else:  # twice as wide, where the headroom costs no term a bit
            wide = parts.to(torch.float64 if parts.dtype == torch.float32 else torch.float32) * self.headroom
        how, wide = dist.ReduceOp.MAX if extreme else dist.ReduceOp.SUM, wide.contiguous()
        if len(parts) == 1:
            dist.all_reduce(result := wide[0], how, group=self.group)
        elif (result := torch.empty_like(wide[0])).numel():
            dist.reduce_scatter(result, list(wide), how, group=self.group)
        if extreme:
            return _ordered(result).view(torch.float32).double() * (1 if op == "max" else -1)
        return result.double() / (self.headroom * (self.size if op == "avg" else 1))

    def _scale(self, call: Call, tensor: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        amax = tensor.new_zeros(self.size, dtype=torch.float64)
        amax[self.rank] = _amax(tensor) if residual is None else torch.maximum(_amax(tensor), _amax(residual))
        dist.all_reduce(amax, group=self.group)
        bound = (amax.max() if call.op == "avg" else amax.sum()) + amax.max() * call.residual
        return (bound / (torch.finfo(call.dtype).max * _ROOM)).log2().ceil().clamp(min=0).neg().exp2().float()

    def _rounded(self, wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """To the dtype's precision, but not to its range."""
        narrow = wide.to(dtype)
        return torch.where(narrow.isinf(), (wide * self.headroom).to(dtype).double() / self.headroom, narrow.double())

    def _all_reduce(self, call: Call, tensor: torch.Tensor, operands: Operands) -> Reduction:
        residual, norm, largest = operands.residual, operands.norm, torch.finfo(call.dtype).max
        outcome = tensor.new_zeros(2, dtype=torch.float32)
        result = Reduction(None if norm is None else tensor.new_empty(tensor.shape), outcome)
        outcome[0] = scale = self._scale(call, tensor, residual) if call.overflow == "scale" else 1.0
        flat, width = tensor.contiguous().view(-1), call.width or 1
        added, step = None if residual is None else residual.reshape(-1), max(1, self.piece // width) * width
        for start in range(0, len(flat), step):
            piece = slice(start, start + step)
            wide = self._reduce(flat[None, piece], call.op)
            if added is not None:
                wide = self._rounded(wide, call.dtype) + added[piece]
            if added is not None or call.op in ("sum", "avg"):
                result.overflowed.logical_or_(wide.to(call.dtype).isinf().any())
            if call.overflow == "saturate":
                wide = wide.clamp(-largest, largest)
            flat[piece] = wide * scale
            if norm is not None and result.normed is not None:
                rows = self._rounded(wide, call.dtype).view(-1, width)
                result.normed.view(-1)[piece] = normalise(rows, norm).view(-1)
        if not tensor.is_contiguous():
            tensor.copy_(flat.view(tensor.shape))
        return result

    def _move(self, call: Call, output: torch.Tensor, operands: Operands) -> None:
        target = _bytes(output)
        if operands.input is None:
            dist.broadcast(target, group=self.group, group_src=call.root)
        elif call.collective == "all_gather":
            dist.all_gather(list(target.view(self.size, operands.sent[0])), _bytes(operands.input), group=self.group)
        else:
            splits = list(operands.received), list(operands.sent)
            dist.all_to_all_single(target, _bytes(operands.input), *splits, group=self.group)
        if not output.is_contiguous():
            output.copy_(target.view(output.dtype).view(output.shape))

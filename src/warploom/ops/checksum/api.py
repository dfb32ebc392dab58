"""The checksum. It is private to the engine, which makes its arguments, so it checks none."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from warploom.ops.call import Call
from warploom.ops.checksum.plan import plan_checksum
from warploom.ops.checksum.reference import add_words
from warploom.ops.dispatch import dispatch
from warploom.ops.op import op
from warploom.runtime.integers import round_up
from warploom.runtime.launch import Runner
from warploom.runtime.layout import VECTOR_BYTES
from warploom.runtime.plan import Plan
from warploom.runtime.target import Target

_WORD_BYTES = torch.int64.itemsize


def _in_vectors(tensor: Tensor) -> Tensor:
    """The tensor if it is dense and whole aligned vectors, or else such a copy, which ends in zeros."""
    offset = int(tensor.storage_offset()) * tensor.element_size()
    if tensor.is_contiguous() and not (tensor.data_ptr() | offset | tensor.nbytes) % VECTOR_BYTES:
        return tensor
    padded = tensor.new_zeros(round_up(tensor.nbytes, VECTOR_BYTES), dtype=torch.uint8)
    padded[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return padded


@torch.no_grad()
def checksum(tensors: Sequence[Tensor]) -> Tensor:
    """An int64 scalar that depends on the tensors' values and their order, but not on their layouts or their device."""
    return dispatch(ChecksumCall(tuple(tensors)))


@op("checksum")
class ChecksumCall(Call):
    values: tuple[Tensor, ...]

    kernel_dtypes = None

    def result(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (), torch.int64

    def _words(self) -> Iterator[tuple[Tensor, int, int]]:
        """Each tensor, its number of words, and the position of its first. Any copies are made one at a time."""
        first = 0
        for tensor in map(_in_vectors, filter(Tensor.numel, self.values)):
            yield tensor, (count := tensor.nbytes // _WORD_BYTES), first
            first += count

    def reference(self) -> Tensor:
        total = self.empty().zero_()
        for tensor, _, first in self._words():
            add_words(tensor.view(-1).view(torch.int64), first, total)
        return total

    def plan(self, layouts: Any, target: Target) -> Plan:
        return plan_checksum(target.sms)

    def launch(self, runner: Runner, addresses: list[int]) -> Tensor:
        total = self.empty().zero_()
        for tensor, count, first in self._words():
            runner([tensor.data_ptr(), count, first], (), total)
        return total

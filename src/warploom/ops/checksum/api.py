"""The checksum: each word is mixed with its position, and the results are summed modulo 2^64.

It is private to the engine, which makes its arguments, so it checks none.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from warploom.ops.call import Call
from warploom.ops.dispatch import dispatch
from warploom.ops.op import op
from warploom.ops.splitmix import splitmix
from warploom.runtime.arguments import Address, Integer, Record
from warploom.runtime.integers import round_up
from warploom.runtime.launch import Runner
from warploom.runtime.layout import VECTOR_BYTES
from warploom.runtime.plan import Launch, Plan, assemble
from warploom.runtime.target import Target

THREADS, BLOCKS_PER_SM = 512, 2
WORDS, COUNT, FIRST, TOTAL = range(4)  # the slots of a launch, which suits a tensor of any size
_CPU_WORDS, _GPU_WORDS = 2**16, 2**22  # at a time: few enough for a CPU's cache, and enough to fill a GPU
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
            for part in tensor.view(-1).view(torch.int64).split(_GPU_WORDS if tensor.is_cuda else _CPU_WORDS):
                total += splitmix(part, torch.arange(first, first + len(part), device=part.device)).sum()
                first += len(part)
        return total

    def plan(self, target: Target) -> Plan:
        arguments = Record(
            "Arguments",
            words=Address(torch.int64, WORDS),
            count=Integer(COUNT),
            first=Integer(FIRST),
            total=Address(torch.int64, TOTAL),
        )
        kernel, packed = assemble("add_words", "ops/checksum/kernel.cuh", {"THREADS": THREADS}, arguments)
        return Plan((Launch(kernel, packed, clusters=target.sms * BLOCKS_PER_SM, threads=THREADS),))

    def launch(self, runner: Runner, addresses: list[int]) -> Tensor:
        total = self.empty().zero_()
        for tensor, count, first in self._words():
            runner.run([tensor.data_ptr(), count, first], (), total)
        return total

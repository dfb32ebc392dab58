"""The checksum. It is private to the engine, which makes its arguments, so it checks none."""

from collections.abc import Sequence

import torch
from torch import Tensor

from warploom.ops import fallback
from warploom.ops.checksum.plan import plan_checksum
from warploom.ops.checksum.reference import add_words
from warploom.runtime.integers import round_up
from warploom.runtime.launch import Runner
from warploom.runtime.layout import VECTOR_BYTES
from warploom.runtime.target import describe

_WORD_BYTES = torch.int64.itemsize


def _in_vectors(tensor: Tensor) -> Tensor:
    """The tensor if it is dense and whole aligned vectors, or else such a copy, which ends in zeros."""
    offset = int(tensor.storage_offset()) * tensor.element_size()
    if tensor.is_contiguous() and not (tensor.data_ptr() | offset | tensor.nbytes) % VECTOR_BYTES:
        return tensor
    padded = tensor.new_zeros(round_up(tensor.nbytes, VECTOR_BYTES), dtype=torch.uint8)
    padded[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return padded


def checksum(tensors: Sequence[Tensor]) -> Tensor:
    """An int64 scalar that depends on the tensors' values and their order, but not on their layouts or their device."""
    total, first, runner = tensors[0].new_zeros((), dtype=torch.int64), 0, None
    if fallback.has_kernel("checksum", total, plain=True, dtypes=(total.dtype,)):
        runner = Runner(plan_checksum(describe(total.device.index).sms), total.device, (), total.dtype)
    for tensor in map(_in_vectors, filter(Tensor.numel, tensors)):
        count = tensor.nbytes // _WORD_BYTES
        if runner:
            runner([tensor.data_ptr(), count, first], (), total)
        else:
            add_words(tensor.view(-1).view(torch.int64), first, total)
        first += count
    return total

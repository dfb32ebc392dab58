"""Which tensors, or elements of one, share memory."""

from types import SimpleNamespace

import numpy as np
import torch

_OVERLAP_EFFORT = 100_000  # steps of NumPy's exact solver, after which two views count as overlapping


def check_distinct_elements(name: str, tensor: torch.Tensor) -> None:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach and tensor.numel():
            raise ValueError(f"{name} has elements that share memory (strides {list(tensor.stride())})")
        reach += stride * (size - 1)


def span(tensor: torch.Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum(stride * (size - 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _phantom(tensor: torch.Tensor) -> np.ndarray:
    """An array with the tensor's addresses, for reasoning about. It is never read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors share a byte. Interleaved views, such as two halves of each row, do not."""
    if not -span(b) < b.data_ptr() - a.data_ptr() < span(a) or not a.numel() or not b.numel():
        return False
    try:
        return bool(np.shares_memory(_phantom(a), _phantom(b), max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def same_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.data_ptr() != b.data_ptr() or a.shape != b.shape or a.dtype != b.dtype:
        return False
    return all(size == 1 or s == t for size, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))

"""What a weight format must say: its parts, how a dense weight becomes them and back, and who reads them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from warploom.gemm.policies.operand_b import OperandB
from warploom.runtime.layout import VECTOR_BYTES, row_pitch
from warploom.runtime.precision import exact_dtype

Parts = tuple[Tensor, ...]
Shape = tuple[int, ...]  # [N, K] or [experts, N, K]
ROWS, COLUMNS = -2, -1


class _Narrowable(Protocol):
    def narrow(self, axis: int, start: int, length: int, /) -> Self: ...


View = TypeVar("View", bound=_Narrowable)  # a tensor, or what stands for one in a plan or a graph


class Part(NamedTuple):
    """One of the tensors in which a format keeps a weight."""

    name: str  # in weight files and messages
    dtype: torch.dtype | None = None  # None for the dense weight's own, which must then be x's
    padded_rows: bool = False  # each row starts where TMA can read; other parts are contiguous
    other_dtypes: tuple[torch.dtype, ...] = ()  # that it may have instead

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        return (self.dtype, *self.other_dtypes) if self.dtype else ()

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        pitch = row_pitch(shape[-1], dtype) if self.padded_rows else shape[-1]
        make = torch.empty if pitch == shape[-1] else torch.zeros
        return make(*shape[:-1], pitch, dtype=dtype, device=device)[..., : shape[-1]]

    def addressable(self, tensor: Tensor) -> bool:
        """Whether a kernel can read it as it lies."""
        if (tensor.storage_offset() * tensor.element_size() if tensor.is_meta else tensor.data_ptr()) % VECTOR_BYTES:
            return False
        if not self.padded_rows:
            return tensor.is_contiguous()
        *outer, last = tensor.stride()
        least = tensor.shape[-1] if tensor.numel() else 0
        return last == 1 and all(step >= least and step * tensor.element_size() % VECTOR_BYTES == 0 for step in outer)


@dataclass(frozen=True, eq=False)
class WeightFormat(ABC):
    """There is one object for each format, so they compare and hash by identity."""

    name: str  # in the registry, in traced graphs and in messages
    parts: tuple[Part, ...]  # the values first
    policy: OperandB  # the GEMM's operand policy that reads them
    fast_policy: OperandB | None = None  # the one for fast_accumulation=True, if that differs

    # The rows and columns at whose multiples a weight can be cut, or None where it cannot.
    granularity: ClassVar[tuple[int | None, int | None]] = None, None
    stacks: ClassVar[bool] = False  # whether it also holds [experts, N, K], each part then having that axis in front
    version: ClassVar[int] = 1  # of the first weight files that could hold it

    ordered = False  # whether its last part is the order of its columns, which x's must be given

    @property
    def header(self) -> dict[str, Any]:
        """What names it in a weight file. This must never change."""
        return {"form": self.name, "block_scales": False}

    @abstractmethod
    def shapes(self, shape: Shape, values: Tensor) -> Sequence[Shape]:
        """Of the parts of a weight whose first part is `values`."""

    @abstractmethod
    def validate(self, parts: Parts, shape: Shape) -> None:
        """Raise ValueError for any number that the kernels must not meet. The parts' shapes and dtypes are right."""

    @abstractmethod
    def pack(self, weight: Tensor) -> Parts:
        """A snapshot, with no temporary near the weight's size. A meta weight gives meta parts."""

    @abstractmethod
    def unpack(self, parts: Parts, shape: Shape, dtype: torch.dtype) -> Tensor:
        """The dense weight, as a new contiguous tensor."""

    def can_narrow(self, axis: int, start: int) -> bool:
        step = self.granularity[axis]
        return step is not None and start % step == 0

    def narrow(self, parts: Sequence[View], axis: int, start: int, length: int) -> tuple[View, ...]:
        """Views that hold a run of the weight's ROWS or COLUMNS. Asked only where `can_narrow`."""
        raise NotImplementedError

    def multiply(self, x: Tensor, parts: Parts, shape: Shape) -> Tensor:
        """What the GEMM means: x @ weight.T in fp32 or better, for a weight [N, K]."""
        exact = exact_dtype(x.dtype)
        return x.to(exact) @ self.unpack(parts, shape, exact).T

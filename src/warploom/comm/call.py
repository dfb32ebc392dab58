"""One collective call: the signature that every rank must share, and this rank's tensors."""

from typing import NamedTuple

import torch

from warploom.ops.norm.api import Norm

COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "barrier")
OPS = ("sum", "avg", "max", "min")
WITHOUT_NVLS = ("one_shot", "two_shot", "ring")
ALGORITHMS = (*WITHOUT_NVLS, "nvls")
OVERFLOWS = ("inf", "saturate", "scale")
REDUCIBLE = (torch.float32, torch.float16, torch.bfloat16)
DTYPES = tuple(sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str))
MAX_RANKS = 8
_CHOICES = (COLLECTIVES, DTYPES, OPS, (None, *ALGORITHMS), OVERFLOWS, (False, True), (False, True))
_ROOTS = 1 << 14


class Call(NamedTuple):
    """With the number of bytes, this decides the launch, so ranks that agree on it run the same grid."""

    collective: str
    dtype: torch.dtype = torch.uint8
    op: str = "sum"
    algorithm: str | None = None
    overflow: str = "inf"
    residual: bool = False
    pre_barrier: bool = False  # only the one-warp barrier that goes ahead of the call
    root: int = 0
    width: int = 0  # of a normalised row

    def code(self) -> int:
        """Under 63 bits, and different for any two calls."""
        code = self.width * _ROOTS + self.root % _ROOTS
        for value, choices in zip(self, _CHOICES, strict=False):
            code = code * len(choices) + choices.index(value)
        return code

    @classmethod
    def of_code(cls, code: int) -> "Call":
        values: list = []
        for choices in reversed(_CHOICES):
            code, index = divmod(code, len(choices))
            values.insert(0, choices[index])
        return cls(*values, *reversed(divmod(code, _ROOTS)))

    def describe(self, nbytes: int) -> str:
        if self.collective == "barrier":
            return "barrier()"
        words = [f"{nbytes // self.dtype.itemsize} elements of {self.dtype}"]
        if self.collective in ("all_reduce", "reduce_scatter"):
            words.append(f"op={self.op!r}")
        words += [f"algorithm={self.algorithm!r}"] * bool(self.algorithm)
        words += [f"overflow={self.overflow!r}"] * (self.overflow != "inf")
        words += ["a residual"] * self.residual + [f"a norm of width {self.width}"] * bool(self.width)
        words += [f"src={self.root}"] * (self.collective == "broadcast")
        return f"{self.collective}({', '.join(words)})"


class Operands(NamedTuple):
    output: torch.Tensor | None = None  # and the input too, of a call in place
    input: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    norm: Norm | None = None
    received: tuple[int, ...] = ()  # in a gather, the bytes from each rank
    sent: tuple[int, ...] = ()  # and those for each rank, or for all of them


class Reduction:
    """What `all_reduce` reports. All of it is on the tensor's device, and ready when the tensor is."""

    __slots__ = ("_outcome", "normed")

    def __init__(self, normed: torch.Tensor | None, outcome: torch.Tensor) -> None:
        self.normed, self._outcome = normed, outcome

    @property
    def scale(self) -> torch.Tensor:
        """The tensor holds the result times this fp32 power of two, which is 1 unless overflow="scale"."""
        return self._outcome[0]

    @property
    def overflowed(self) -> torch.Tensor:
        """A bool: whether any element of the result, unscaled, is too large for the dtype."""
        return self._outcome[1:].view(torch.bool)[0]

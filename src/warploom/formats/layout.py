"""A weight as a plan sees it."""

from typing import Any, NamedTuple

from warploom.formats.format import ROWS, WeightFormat
from warploom.formats.packed import format_of, parts_of
from warploom.gemm.policies.operand_b import DENSE, OperandB
from warploom.runtime.layout import Layout


class WeightLayout(NamedTuple):
    format: WeightFormat | None  # None for a dense weight
    parts: tuple[Layout, ...]
    shape: tuple[int, ...]  # [N, K] or [experts, N, K]

    @classmethod
    def of(cls, weight: Any) -> "WeightLayout":
        """From a Layout, or a PackedWeight whose parts are Layouts."""
        parts: Any = parts_of(weight)
        return cls(format_of(weight), parts, tuple(weight.shape))

    def policy(self, fast_accumulation: bool = False) -> OperandB:
        return (fast_accumulation and self.format.fast_policy) or self.format.policy if self.format else DENSE

    def rows(self, first: int, count: int) -> tuple[Layout, ...]:
        """The parts that hold these."""
        if count == self.shape[ROWS]:
            return self.parts
        if self.format:
            return self.format.narrow(self.parts, ROWS, first, count)
        return (self.parts[0].narrow(ROWS, first, count),)

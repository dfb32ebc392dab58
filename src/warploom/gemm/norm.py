"""A norm's parameters, for the kernels that include include/norm.cuh."""

from typing import NamedTuple

from warploom.runtime.arguments import Number, Record, view
from warploom.runtime.layout import VECTOR, Layout


class NormLayout(NamedTuple):
    centre: bool  # LayerNorm subtracts the mean; RMSNorm does not
    weight: Layout | None
    bias: Layout | None
    first_number: int  # the slot of eps, which offset follows

    @property
    def parameters(self) -> list[Layout]:
        return [layout for layout in (self.weight, self.bias) if layout]

    def record(self, prefix: str = "") -> Record:
        """The prefix tells the types of several norms apart."""
        return Record(
            f"{prefix}NormArguments",
            CENTRE=self.centre,
            HAS_WEIGHT=bool(self.weight),
            HAS_BIAS=bool(self.bias),
            weight=self.weight and view(f"{prefix}NormWeight", self.weight, vector=VECTOR),
            bias=self.bias and view(f"{prefix}NormBias", self.bias, vector=VECTOR),
            eps=Number(self.first_number),
            offset=Number(self.first_number + 1),
        )

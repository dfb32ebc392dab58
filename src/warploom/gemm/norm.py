"""A norm's parameters, for the kernels that include include/norm.cuh."""

from typing import NamedTuple

import torch

from warploom.runtime.arguments import Number, Record, view
from warploom.runtime.layout import VECTOR, Layout


class NormLayout(NamedTuple):
    centre: bool  # LayerNorm subtracts the mean; RMSNorm does not
    weight: Layout | None
    bias: Layout | None
    first_number: int  # the slot of eps, which offset follows

    @classmethod
    def of(
        cls, centre: bool, weight: torch.Tensor | None, bias: torch.Tensor | None, *, first_slot: int, first_number: int
    ) -> "NormLayout":
        layouts = [None if t is None else Layout.of(t, slot) for slot, t in enumerate((weight, bias), first_slot)]
        return cls(centre, layouts[0], layouts[1], first_number)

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

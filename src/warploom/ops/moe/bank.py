"""All the experts' matrices for one product, in the form that a torch.library operator can take."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.formats.quantized import QuantizedWeight, scales_shape
from warploom.formats.stored import QUANTISED, addressable
from warploom.gemm.problem import Form
from warploom.ops.fallback import all_plain
from warploom.ops.moe.kernels import experts_fallback_reason
from warploom.runtime import checks


class Bank(NamedTuple):
    data: Tensor  # [experts, N, K]
    scales: Tensor | None = None
    kind: str = "dense"

    @property
    def form(self) -> Form:
        return Form(self.kind, self.scales is not None and self.scales.dim() == 3)

    def matrix(self, expert: int) -> Tensor | QuantizedWeight:
        data = self.data[expert]
        return data if self.scales is None else QuantizedWeight._of(self.form, data, [self.scales[expert]], data.shape)

    def check(self, name: str, x: Tensor, *axes: str) -> None:
        if self.kind != "dense" and self.kind not in QUANTISED:
            raise ValueError(f"{name}'s scheme is {self.kind!r}, but must be one of dense, {', '.join(QUANTISED)}")
        checks.check_tensor(name, self.data, (QUANTISED.get(self.kind, x.dtype),), x.device)
        checks.check_axes(name, self.data, "experts", *axes)
        if self.kind == "dense" and self.scales is not None:
            raise ValueError(f"{name} has scales, but its scheme is dense")
        if self.kind != "dense":
            checks.check_tensor(f"{name}'s scales", self.scales, (torch.float32,), x.device)
            assert self.scales is not None
            shape = scales_shape(self.data.shape, self.kind == "fp8" and self.form.block_scales)
            checks.check_shape(f"{name}'s scales", self.scales, shape, "one for each row or block")

    def check_limits(self, name: str) -> None:
        checks.check_matrix_extents(name, self.data)

    def fallback_reason(self, name: str) -> str | None:
        data, scales, _ = self
        stored = all_plain((data, scales)) and data.numel()
        if stored and scales is not None and not (addressable(data, padded_rows=True) and addressable(scales)):
            return f"{name} is not laid out as a QuantizedWeight keeps it"
        return experts_fallback_reason(self.data.shape[0])


def bank_of(weight: Any) -> Bank:
    """Whatever is not quantised is left for the checks to judge."""
    if isinstance(weight, QuantizedWeight):
        return Bank(weight._data, weight._sides[0], weight._form.kind)
    return Bank(weight)

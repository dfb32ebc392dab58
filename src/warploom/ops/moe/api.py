"""`wl.grouped_linear` and `wl.moe`: grouped GEMMs, in which each row meets its own expert's matrix."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from warploom.formats.api import QuantizedWeight, unwrap
from warploom.formats.format import ROWS
from warploom.formats.layout import WeightLayout
from warploom.formats.packed import PackedWeight, Weight, check_weight, format_of
from warploom.ops.call import Call
from warploom.ops.dispatch import dispatch
from warploom.ops.fallback import all_plain
from warploom.ops.moe import reference
from warploom.ops.moe.kernels import experts_fallback_reason
from warploom.ops.moe.plan import Stages, grouped_stages, moe_stages
from warploom.ops.op import op
from warploom.runtime import checks
from warploom.runtime.checks import FLOATS, INDICES, check_activation, check_shape, check_tensor
from warploom.runtime.compiler import Kernel
from warploom.runtime.plan import Plan
from warploom.runtime.target import Target


def grouped_linear(x: Tensor, weight: Weight | QuantizedWeight, ends: Tensor) -> Tensor:
    """x[ends[e - 1] : ends[e]] @ weight[e].T for each expert e, as one [rows, N]. Rows past the last end are zeros.

    x: [rows, K], with any strides.
    weight: [experts, N, K], with any strides, or quantised.
    ends: integers [experts], the running total of the experts' rows. One that falls, or passes x's rows,
        raises on a CPU and makes the whole result NaN on a GPU.
    """
    return dispatch(GroupedCall(x, unwrap(weight), ends))


def moe(
    x: Tensor,
    gate_up: Weight | QuantizedWeight,
    down: Weight | QuantizedWeight,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
) -> Tensor:
    """A layer of gated experts. For each token, in fp32 and in the order of its ids, the sum of

        weights[j] * linear(linear(x, gate_up[ids[j]], activation=activation, gated=True), down[ids[j]])

    x: [..., H], with any strides.
    gate_up, down: [experts, 2 * I, H] with the gate's rows first, and [experts, H, I]. Either may be quantised.
    ids: integers [..., top_k]. A negative one adds nothing, whatever its weight. One past the last expert raises on a
        CPU and makes its token NaN on a GPU, unless its weight is zero.
    weights: [..., top_k], of x's dtype or fp32.
    activation: "relu", "gelu", "gelu_tanh" or "silu".
    """
    return dispatch(MoeCall(x, unwrap(gate_up), unwrap(down), ids, weights, activation))


def _check_experts(name: str, weight: Any, x: Tensor, *axes: str) -> None:
    check_weight(name, weight, x)
    if len(weight.shape) != 3:
        raise ValueError(f"{name} has shape {list(weight.shape)}, but must be [experts, {', '.join(axes)}]")


def _fallback_reason(name: str, weight: Weight) -> str | None:
    if isinstance(weight, PackedWeight) and all_plain(weight.parts) and all(weight.shape) and not weight.addressable:
        return f"{name} is not laid out as a QuantizedWeight keeps it"
    return experts_fallback_reason(weight.shape[0])


@op("grouped_linear")
class GroupedCall(Call):
    x: Tensor
    weight: Weight
    ends: Tensor

    def check(self) -> None:
        x = self.x
        check_tensor("x", x, FLOATS)
        checks.check_axes("x", x, "rows", "K")
        _check_experts("weight", self.weight, x, "N", "K")
        experts, rows, columns = shape = self.weight.shape
        if columns != x.shape[1]:
            hint = "; pass a weight that is stored [experts, K, N] as weight.mT" if rows == x.shape[1] else ""
            raise ValueError(f"weight has shape {list(shape)}, but must be [experts, N, {x.shape[1]}] to match x{hint}")
        check_tensor("ends", self.ends, INDICES, x.device)
        check_shape("ends", self.ends, (experts,), "one for each of weight's experts")

    def check_limits(self) -> None:
        checks.check_matrix_extents("x", self.x)
        checks.check_matrix_extents("weight", self.weight)

    def fallback_reason(self) -> str | None:
        return _fallback_reason("weight", self.weight)

    def result(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self.x.shape[0], self.weight.shape[1]), self.x.dtype

    def reference(self) -> Tensor:
        return reference.grouped_linear(self.x, self.weight, self.ends)

    def _stages(self, layouts: Any, target: Target) -> Stages:
        return grouped_stages(layouts.x, WeightLayout.of(layouts.weight), layouts.ends, self.result_layout(), target)

    def plan(self, layouts: Any, target: Target) -> Plan:
        return self._stages(layouts, target).plan()

    def every_kernel(self, layouts: Any, target: Target) -> Iterator[Kernel]:
        return self._stages(layouts, target).every_product()


@op("moe")
class MoeCall(Call):
    x: Tensor
    gate_up: Weight
    down: Weight
    ids: Tensor
    weights: Tensor
    activation: str

    def check(self) -> None:
        x, ids = self.x, self.ids
        check_activation(self.activation, optional=False)
        check_tensor("x", x, FLOATS)
        if x.dim() == 0:
            raise ValueError("x has shape [], but must be [..., H]")
        _check_experts("gate_up", self.gate_up, x, "2 * I", "H")
        _check_experts("down", self.down, x, "H", "I")
        hidden, (experts, rows, columns) = x.shape[-1], self.gate_up.shape
        if columns != hidden or rows % 2:
            hint = "; pass one that is stored [experts, H, 2 * I] as gate_up.mT" if columns != rows == hidden else ""
            wanted = f"[experts, 2 * I, {hidden}] to match x{hint}"
            raise ValueError(f"gate_up has shape {[experts, rows, columns]}, but must be {wanted}")
        check_shape("down", self.down, (experts, hidden, rows // 2), "gate_up's experts, H and I")
        check_tensor("ids", ids, INDICES, x.device)
        if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
            raise ValueError(f"ids has shape {list(ids.shape)}, but must be x's {list(x.shape[:-1])} and then top_k")
        check_tensor("weights", self.weights, (x.dtype, torch.float32), x.device)
        check_shape("weights", self.weights, ids.shape, "that of ids")

    def check_limits(self) -> None:
        checks.check_matrix_extents("x", self.x)
        checks.check_extent("ids", self.ids.numel(), "elements")
        checks.check_matrix_extents("gate_up", self.gate_up)
        checks.check_matrix_extents("down", self.down)

    def fallback_reason(self) -> str | None:
        inner, format = self.down.shape[2], format_of(self.gate_up)
        if format and not format.can_narrow(ROWS, inner):
            needed = f"the kernels need a multiple of {format.granularity[ROWS]}"
            return f"gate_up is {format.name} and has an I of {inner}, and {needed}"
        return _fallback_reason("gate_up", self.gate_up) or _fallback_reason("down", self.down)

    def reference(self) -> Tensor:
        return reference.moe(self.x, self.gate_up, self.down, self.ids, self.weights, self.activation)

    def _stages(self, layouts: Any, target: Target) -> Stages:
        gate_up, down, out = WeightLayout.of(layouts.gate_up), WeightLayout.of(layouts.down), self.result_layout()
        return moe_stages(layouts.x, gate_up, down, layouts.ids, layouts.weights, self.activation, out, target)

    def plan(self, layouts: Any, target: Target) -> Plan:
        return self._stages(layouts, target).plan()

    def every_kernel(self, layouts: Any, target: Target) -> Iterator[Kernel]:
        return self._stages(layouts, target).every_product()

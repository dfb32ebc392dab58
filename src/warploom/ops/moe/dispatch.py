"""`wl.grouped_linear` and `wl.moe`: products in which each row meets its own expert's matrix."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from warploom.formats.api import QuantizedWeight, unwrap
from warploom.formats.format import ROWS
from warploom.formats.layout import WeightLayout
from warploom.formats.packed import PackedWeight, Weight, check_weight, flatten, format_of, unflatten
from warploom.ops.call import Call, define, dispatch
from warploom.ops.fallback import all_plain
from warploom.ops.moe import reference
from warploom.ops.moe.kernels import experts_fallback_reason
from warploom.ops.moe.plan import Stages, grouped_stages, moe_stages
from warploom.runtime import checks
from warploom.runtime.checks import FLOATS, INDICES, check_activation, check_shape, check_tensor
from warploom.runtime.compiler import Kernel
from warploom.runtime.launch import Runner
from warploom.runtime.layout import Layout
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
    check_activation(activation, optional=False)
    return dispatch(MoeCall(x, unwrap(gate_up), unwrap(down), ids, weights, activation))


def _slots(weight: Weight) -> tuple[Any, ...]:
    """Dense experts leave the slot of the scales empty."""
    return weight.parts if isinstance(weight, PackedWeight) else (weight, None)


def _key(weight: Weight) -> Any:
    return (weight.format, weight.shape) if isinstance(weight, PackedWeight) else None


def _experts(weight: Weight, layouts: list[Any]) -> WeightLayout:
    return WeightLayout(format_of(weight), tuple(filter(None, layouts)), tuple(weight.shape))


def _check_experts(name: str, weight: Any, x: Tensor, *axes: str) -> None:
    check_weight(name, weight, x)
    if len(weight.shape) != 3:
        raise ValueError(f"{name} has shape {list(weight.shape)}, but must be [experts, {', '.join(axes)}]")


def _fallback_reason(name: str, weight: Weight) -> str | None:
    if isinstance(weight, PackedWeight) and all_plain(weight.parts) and all(weight.shape) and not weight.addressable:
        return f"{name} is not laid out as a QuantizedWeight keeps it"
    return experts_fallback_reason(weight.shape[0])


@dataclass
class _ProductCall(Call):
    x: Tensor

    def stages(self, layouts: list[Any], out: Layout, device: Target) -> Stages:
        raise NotImplementedError

    def _stages(self, layouts: list[Any], device: Target) -> Stages:
        return self.stages(layouts, Layout.dense(len(layouts), *self.result()), device)

    def plan(self, layouts: list[Any], device: Target) -> Plan:
        return self._stages(layouts, device).plan()

    def every_kernel(self, layouts: list[Any], device: Target) -> Iterator[Kernel]:
        return self._stages(layouts, device).every_product()

    def empty(self) -> Tensor:
        return self.x.new_empty(self.result()[0])

    def launch(self, runner: Runner, addresses: list[int]) -> Tensor:
        return runner(addresses, (), None)


@dataclass
class GroupedCall(_ProductCall):
    weight: Weight
    ends: Tensor

    operator = "grouped_linear"
    names = "x", "weight", "weight's scales", "ends"

    def tensors(self) -> tuple[Any, ...]:
        return self.x, *_slots(self.weight), self.ends

    def options(self) -> list[Any]:
        return [self.operator, _key(self.weight)]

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

    def stages(self, layouts: list[Any], out: Layout, device: Target) -> Stages:
        x, *parts, ends = layouts
        return grouped_stages(x, _experts(self.weight, parts), ends, out, device)

    def result(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self.x.shape[0], self.weight.shape[1]), self.x.dtype

    def reference(self) -> Tensor:
        return reference.grouped_linear(self.x, self.weight, self.ends)

    def node(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return torch.ops.warploom.grouped_linear, (self.x, *flatten([self.weight]), self.ends)


@dataclass
class MoeCall(_ProductCall):
    gate_up: Weight
    down: Weight
    ids: Tensor
    weights: Tensor
    activation: str

    operator = "moe"
    names = "x", "gate_up", "gate_up's scales", "down", "down's scales", "ids", "weights"

    def tensors(self) -> tuple[Any, ...]:
        return self.x, *_slots(self.gate_up), *_slots(self.down), self.ids, self.weights

    def options(self) -> list[Any]:
        return [self.operator, _key(self.gate_up), _key(self.down), self.activation]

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

    def stages(self, layouts: list[Any], out: Layout, device: Target) -> Stages:
        (x, *parts, ids, weights), split = layouts, len(_slots(self.gate_up))
        gate_up, down = _experts(self.gate_up, parts[:split]), _experts(self.down, parts[split:])
        return moe_stages(x, gate_up, down, ids, weights, self.activation, out, device)

    def reference(self) -> Tensor:
        return reference.moe(self.x, self.gate_up, self.down, self.ids, self.weights, self.activation)

    def node(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        experts = *flatten([self.gate_up]), *flatten([self.down])
        return torch.ops.warploom.moe, (self.x, *experts, self.ids, self.weights, self.activation)


def _grouped_call(x: Tensor, parts: list[Tensor], format: str, shape: list[int], ends: Tensor) -> Call:
    return GroupedCall(x, unflatten(parts, format, shape)[0], ends)


def _moe_call(x: Tensor, *rest: Any) -> Call:
    return MoeCall(x, unflatten(*rest[:3])[0], unflatten(*rest[3:6])[0], *rest[6:])


define("grouped_linear(Tensor x, Tensor[] weight, str format, SymInt[] shape, Tensor ends) -> Tensor", _grouped_call)
define(
    """moe(Tensor x, Tensor[] gate_up, str gate_up_format, SymInt[] gate_up_shape, Tensor[] down, str down_format,
    SymInt[] down_shape, Tensor ids, Tensor weights, str activation) -> Tensor""",
    _moe_call,
)

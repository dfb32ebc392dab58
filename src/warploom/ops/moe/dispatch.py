"""`wl.grouped_linear` and `wl.moe`: products in which each row meets its own expert's matrix."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from warploom.formats.quantized import QuantizedWeight
from warploom.gemm.grouped import Experts
from warploom.gemm.problem import SCALE_BLOCK
from warploom.ops.call import Call, define, dispatch
from warploom.ops.moe import reference
from warploom.ops.moe.bank import Bank, bank_of
from warploom.ops.moe.plan import Stages, grouped_stages, moe_stages
from warploom.runtime import checks
from warploom.runtime.checks import FLOATS, INDICES, check_activation, check_shape, check_tensor
from warploom.runtime.compiler import Kernel
from warploom.runtime.launch import Runner
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Plan
from warploom.runtime.target import Target


def grouped_linear(x: Tensor, weight: Tensor | QuantizedWeight, ends: Tensor) -> Tensor:
    """x[ends[e - 1] : ends[e]] @ weight[e].T for each expert e, as one [rows, N]. Rows past the last end are zeros.

    x: [rows, K], with any strides.
    weight: [experts, N, K], with any strides, or quantised.
    ends: integers [experts], the running total of the experts' rows. One that falls, or passes x's rows,
        raises on a CPU and makes the whole result NaN on a GPU.
    """
    return dispatch(GroupedCall(x, bank_of(weight), ends))


def moe(
    x: Tensor,
    gate_up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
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
    return dispatch(MoeCall(x, bank_of(gate_up), bank_of(down), ids, weights, activation))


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
    weight: Bank
    ends: Tensor

    operator = "grouped_linear"
    names = "x", "weight", "weight's scales", "ends"

    def tensors(self) -> tuple[Any, ...]:
        return self.x, self.weight.data, self.weight.scales, self.ends

    def options(self) -> list[Any]:
        return [self.operator, self.weight.kind]

    def check(self) -> None:
        x = self.x
        check_tensor("x", x, FLOATS)
        checks.check_axes("x", x, "rows", "K")
        self.weight.check("weight", x, "N", "K")
        experts, rows, columns = shape = self.weight.data.shape
        if columns != x.shape[1]:
            hint = "; pass a weight that is stored [experts, K, N] as weight.mT" if rows == x.shape[1] else ""
            raise ValueError(f"weight has shape {list(shape)}, but must be [experts, N, {x.shape[1]}] to match x{hint}")
        check_tensor("ends", self.ends, INDICES, x.device)
        check_shape("ends", self.ends, (experts,), "one for each of weight's experts")

    def check_limits(self) -> None:
        checks.check_matrix_extents("x", self.x)
        self.weight.check_limits("weight")

    def fallback_reason(self) -> str | None:
        return self.weight.fallback_reason("weight")

    def stages(self, layouts: list[Any], out: Layout, device: Target) -> Stages:
        x, data, scales, ends = layouts
        return grouped_stages(x, Experts(self.weight.form, data, scales), ends, out, device)

    def result(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self.x.shape[0], self.weight.data.shape[1]), self.x.dtype

    def reference(self) -> Tensor:
        return reference.grouped_linear(self.x, self.weight, self.ends)

    def node(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        data, scales, kind = self.weight
        return torch.ops.warploom.grouped_linear, (self.x, data, self.ends, scales, kind)


@dataclass
class MoeCall(_ProductCall):
    gate_up: Bank
    down: Bank
    ids: Tensor
    weights: Tensor
    activation: str

    operator = "moe"
    names = "x", "gate_up", "gate_up's scales", "down", "down's scales", "ids", "weights"

    def tensors(self) -> tuple[Any, ...]:
        first, second = self.gate_up, self.down
        return self.x, first.data, first.scales, second.data, second.scales, self.ids, self.weights

    def options(self) -> list[Any]:
        return [self.operator, self.gate_up.kind, self.down.kind, self.activation]

    def check(self) -> None:
        x, ids = self.x, self.ids
        check_activation(self.activation, optional=False)
        check_tensor("x", x, FLOATS)
        if x.dim() == 0:
            raise ValueError("x has shape [], but must be [..., H]")
        self.gate_up.check("gate_up", x, "2 * I", "H")
        self.down.check("down", x, "H", "I")
        hidden, (experts, rows, columns) = x.shape[-1], self.gate_up.data.shape
        if columns != hidden or rows % 2:
            hint = "; pass one that is stored [experts, H, 2 * I] as gate_up.mT" if columns != rows == hidden else ""
            wanted = f"[experts, 2 * I, {hidden}] to match x{hint}"
            raise ValueError(f"gate_up has shape {[experts, rows, columns]}, but must be {wanted}")
        check_shape("down", self.down.data, (experts, hidden, rows // 2), "gate_up's experts, H and I")
        check_tensor("ids", ids, INDICES, x.device)
        if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
            raise ValueError(f"ids has shape {list(ids.shape)}, but must be x's {list(x.shape[:-1])} and then top_k")
        check_tensor("weights", self.weights, (x.dtype, torch.float32), x.device)
        check_shape("weights", self.weights, ids.shape, "that of ids")

    def check_limits(self) -> None:
        checks.check_matrix_extents("x", self.x)
        checks.check_extent("ids", self.ids.numel(), "elements")
        self.gate_up.check_limits("gate_up")
        self.down.check_limits("down")

    def fallback_reason(self) -> str | None:
        inner = self.down.data.shape[2]
        if self.gate_up.form.block_scales and inner % SCALE_BLOCK:
            return f"gate_up has block scales and an I of {inner}, and the kernels need a multiple of {SCALE_BLOCK}"
        return self.gate_up.fallback_reason("gate_up") or self.down.fallback_reason("down")

    def stages(self, layouts: list[Any], out: Layout, device: Target) -> Stages:
        x, first, first_scales, second, second_scales, ids, weights = layouts
        gate_up, down = Experts(self.gate_up.form, first, first_scales), Experts(self.down.form, second, second_scales)
        return moe_stages(x, gate_up, down, ids, weights, self.activation, out, device)

    def reference(self) -> Tensor:
        return reference.moe(self.x, self.gate_up, self.down, self.ids, self.weights, self.activation)

    def node(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        first, second = self.gate_up, self.down
        stored = first.scales, first.kind, second.scales, second.kind
        return torch.ops.warploom.moe, (
            self.x,
            first.data,
            second.data,
            self.ids,
            self.weights,
            self.activation,
            *stored,
        )


def _grouped_call(x: Tensor, weight: Tensor, ends: Tensor, scales: Tensor | None = None, kind: str = "dense") -> Call:
    return GroupedCall(x, Bank(weight, scales, kind), ends)


def _moe_call(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    activation: str = "silu",
    gate_up_scales: Tensor | None = None,
    gate_up_kind: str = "dense",
    down_scales: Tensor | None = None,
    down_kind: str = "dense",
) -> Call:
    banks = Bank(gate_up, gate_up_scales, gate_up_kind), Bank(down, down_scales, down_kind)
    return MoeCall(x, *banks, ids, weights, activation)


define(
    'grouped_linear(Tensor x, Tensor weight, Tensor ends, Tensor? scales=None, str scheme="dense") -> Tensor',
    _grouped_call,
)
define(
    """moe(Tensor x, Tensor gate_up, Tensor down, Tensor ids, Tensor weights, str activation="silu",
    Tensor? gate_up_scales=None, str gate_up_scheme="dense", Tensor? down_scales=None, str down_scheme="dense"
    ) -> Tensor""",
    _moe_call,
)

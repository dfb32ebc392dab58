"""`wl.route`, `wl.grouped_linear` and `wl.moe`: choosing experts, and GEMMs in which each row meets its own."""

from collections.abc import Iterator

import torch
from torch import Tensor

from warploom.formats.api import QuantizedWeight, unwrap
from warploom.formats.format import ROWS
from warploom.formats.packed import PackedWeight, Weight, check_weight, format_of
from warploom.ops.call import Call
from warploom.ops.dispatch import dispatch
from warploom.ops.fallback import KERNEL_DTYPES, all_plain
from warploom.ops.moe import kernels, reference
from warploom.ops.moe.plan import grouped_stages, moe_stages
from warploom.ops.moe.routing import Routing
from warploom.ops.op import op
from warploom.pipeline.registers import LANES
from warploom.runtime import checks
from warploom.runtime.checks import FLOATS, INDICES, check_shape, check_tensor
from warploom.runtime.compiler import Kernel
from warploom.runtime.launch import Runner
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Plan
from warploom.runtime.precision import exact_dtype
from warploom.runtime.target import Target


def route(
    logits: Tensor,
    top_k: int,
    *,
    renormalize: bool = True,
    score: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_top: int = 1,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Scores all the experts in fp32, and takes the top_k: int64 ids and fp32 weights, each [..., top_k].

    The best expert comes first, and ties go to the lowest id. A row with a NaN has distinct ids and NaN weights.

    logits: [..., experts], with any strides.
    top_k: from 1 to the number of experts that may be chosen.
    renormalize: scale each token's weights to add up to 1.
    score: "softmax" or "sigmoid".
    bias: [experts], added to the scores for choosing, and not for the weights.
    groups, top_groups, group_top: the experts form equal groups, and only those in the best `top_groups` may be
        chosen. A group ranks by the sum of its `group_top` best scores: 1 in DeepSeek-V2, and 2 in V3.
    scale: multiplies the weights last.
    """
    scale = 1.0 if scale is None else scale  # torch.compile would make a float default symbolic, and trace twice
    return dispatch(RouteCall(logits, Routing(top_k, renormalize, score, bias, groups, top_groups, group_top, scale)))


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


def _fallback_reason(name: str, weight: Weight) -> str | None:
    if isinstance(weight, PackedWeight) and all_plain(weight.parts) and all(weight.shape) and not weight.addressable:
        return f"{name} is not laid out as a QuantizedWeight keeps it"
    return kernels.experts_fallback_reason(weight.shape[0])


@op("route", results=2)
class RouteCall(Call):
    logits: Tensor
    routing: Routing

    kernel_dtypes = (*KERNEL_DTYPES, torch.float32)

    def check(self) -> None:
        check_tensor("logits", self.logits, FLOATS)
        checks.check_axes("logits", self.logits, "...", "experts")
        self.routing.check(self.logits.shape[-1], self.logits.dtype, self.logits.device)

    def check_limits(self) -> None:
        checks.check_matrix_extents("logits", self.logits)

    def fallback_reason(self) -> str | None:
        if self.routing.top_groups < self.routing.groups > LANES:
            return f"there are {self.routing.groups} groups, and the kernel takes up to {LANES}"
        return kernels.experts_fallback_reason(self.logits.shape[-1])

    def plan(self, target: Target) -> Plan:
        layouts, (shape, dtype), slot = self.layouts(), self.result(), len(self.tensors())
        ids, weights = Layout.dense(slot, shape, torch.int64), Layout.dense(slot + 1, shape, dtype)
        return Plan((kernels.route(layouts.logits, layouts.routing, ids, weights),))

    def result(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (*self.logits.shape[:-1], self.routing.top_k), exact_dtype(self.logits.dtype)

    def _ids(self) -> Tensor:
        return self.logits.new_empty(self.result()[0], dtype=torch.int64)

    def empty(self) -> tuple[Tensor, Tensor]:
        return self._ids(), super().empty()

    def reference(self) -> tuple[Tensor, Tensor]:
        return reference.route(self.logits, self.routing)

    def launch(self, runner: Runner, addresses: list[int]) -> tuple[Tensor, Tensor]:
        ids = self._ids()
        return ids, runner.run([*addresses, ids.data_ptr()], self.numbers(), None)


@op("grouped_linear")
class GroupedCall(Call):
    x: Tensor
    weight: Weight
    ends: Tensor

    def check(self) -> None:
        x = self.x
        check_tensor("x", x, FLOATS)
        checks.check_axes("x", x, "rows", "K")
        check_weight("weight", self.weight, x)
        checks.check_axes("weight", self.weight, "experts", "N", "K")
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

    def plan(self, target: Target) -> Plan:
        return grouped_stages(self, target).plan()

    def every_kernel(self, target: Target) -> Iterator[Kernel]:
        return grouped_stages(self, target).every_kernel()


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
        checks.choice("activation", self.activation, checks.ACTIVATIONS)
        check_tensor("x", x, FLOATS)
        checks.check_axes("x", x, "...", "H")
        check_weight("gate_up", self.gate_up, x)
        checks.check_axes("gate_up", self.gate_up, "experts", "2 * I", "H")
        check_weight("down", self.down, x)
        checks.check_axes("down", self.down, "experts", "H", "I")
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

    def plan(self, target: Target) -> Plan:
        return moe_stages(self, target).plan()

    def every_kernel(self, target: Target) -> Iterator[Kernel]:
        return moe_stages(self, target).every_kernel()

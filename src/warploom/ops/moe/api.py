"""`wl.route`, `wl.grouped_linear` and `wl.moe`: choosing experts, and GEMMs in which each row meets its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from warploom.formats.api import QuantizedWeight, unwrap
from warploom.formats.format import ROWS
from warploom.formats.packed import PackedWeight, Weight, check_weight, format_of, multiply
from warploom.ops.aliasing import overlap, same_elements
from warploom.ops.call import Call
from warploom.ops.dispatch import dispatch
from warploom.ops.fallback import KERNEL_DTYPES, all_plain
from warploom.ops.fields import Eager, Mutable
from warploom.ops.linear.api import linear
from warploom.ops.moe import kernels, reference
from warploom.ops.moe.gate import Gate
from warploom.ops.moe.plan import Stages, grouped_stages, moe_stages, routed_stages
from warploom.ops.moe.routing import Routing
from warploom.ops.norm.api import Norm, normalise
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
    alpha: float | None = None,
    limit: float | None = None,
    up_offset: float | None = None,
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    shared: tuple[Weight | QuantizedWeight, Weight | QuantizedWeight] | None = None,
    shared_gate: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A layer of gated experts. For each token, in fp32, the residual plus the shared expert plus, for each of its ids,

        gate, up = halves of x @ gate_up[id].T + gate_up_bias[id]
        middle = act(alpha * min(gate, limit)) / alpha * (clamp(up, -limit, limit) + up_offset)
        weight * (middle @ down[id].T + down_bias[id])

    x: [..., H], with any strides.
    gate_up, down: [experts, 2 * I, H] with the gate's rows first, and [experts, H, I]. Either may be quantised.
    ids: integers [..., top_k]. A negative one adds nothing, whatever its weight. One past the last expert raises on a
        CPU and makes its token NaN on a GPU, unless its weight is zero.
    weights: [..., top_k], of x's dtype or fp32.
    activation: "relu", "gelu", "gelu_tanh" or "silu".
    alpha, limit, up_offset: each does nothing by default. gpt-oss has 1.702, 7 and 1.
    interleaved: the even rows of gate_up are the gate's, and the odd ones up's. Both then round to x's dtype.
    gate_up_bias, down_bias: [experts, 2 * I] and [experts, H], of x's dtype or fp32.
    shared: gate_up [2 * J, H] and down [H, J] of an expert that every token meets. Its gate is a plain `activation`.
    shared_gate: [1, H]. That expert's weight is then sigmoid(x @ shared_gate.T), and not 1.
    residual: of x's shape and dtype.
    out: where to write. It may be exactly x or `residual`, and must overlap no other input.
    """
    gate = Gate(activation, alpha, limit, up_offset, interleaved)
    experts = unwrap(gate_up), unwrap(down), gate_up_bias, down_bias
    call = MoeCall(x, out, gate, *experts, residual, None, None, ids, weights)
    if shared is not None or shared_gate is not None:
        call.check()
        first, second = _checked_shared(x, shared, shared_gate)
        call.shared = linear(linear(x, first, activation=activation, gated=True), second)
        if shared_gate is not None:
            call.shared_logits = linear(x, shared_gate, out_dtype=exact_dtype(x.dtype))
    return dispatch(call)


def _checked_shared(x: Tensor, shared: Any, gate: Tensor | None) -> tuple[Weight, Weight]:
    if not isinstance(shared, tuple | list) or len(shared) != 2:
        raise TypeError(f"shared must be a pair of gate_up and down, not {type(shared).__name__}")
    gate_up, down = map(unwrap, shared)
    check_weight("shared's gate_up", gate_up, x)
    check_weight("shared's down", down, x)
    checks.check_axes("shared's down", down, "H", "J")
    check_shape("shared's down", down, (x.shape[-1], down.shape[1]), "x's H, and then J")
    check_shape("shared's gate_up", gate_up, (2 * down.shape[1], x.shape[-1]), "2 * J, and then x's H")
    if gate is not None:
        check_tensor("shared_gate", gate, (x.dtype,), x.device)
        check_shape("shared_gate", gate, (1, x.shape[-1]), "one row of x's H")
    return gate_up, down


def _fallback_reason(name: str, weight: Weight) -> str | None:
    if isinstance(weight, PackedWeight) and all_plain(weight.parts) and all(weight.shape) and not weight.addressable:
        return f"{name} is not laid out as a QuantizedWeight keeps it"
    return kernels.experts_fallback_reason(weight.shape[0])


def _routing_fallback_reason(experts: int, routing: Routing) -> str | None:
    if routing.top_groups < routing.groups > LANES:
        return f"there are {routing.groups} groups, and the kernel takes up to {LANES}"
    return kernels.experts_fallback_reason(experts)


@op("route", results=2)
class RouteCall(Call):
    logits: Tensor
    routing: Routing

    kernel_dtypes = (*KERNEL_DTYPES, torch.float32)

    def check(self) -> None:
        check_tensor("logits", self.logits, FLOATS)
        checks.check_axes("logits", self.logits, "...", "experts")
        self.routing.check(self.logits)

    def check_limits(self) -> None:
        checks.check_matrix_extents("logits", self.logits)

    def fallback_reason(self) -> str | None:
        return _routing_fallback_reason(self.logits.shape[-1], self.routing)

    def plan(self, target: Target) -> Plan:
        layouts, (shape, dtype), slot = self.layouts(), self.result(), len(self.tensors())
        ids, weights = Layout.dense(slot, shape, torch.int64), Layout.dense(slot + 1, shape, dtype)
        return Plan((kernels.route(layouts.logits, layouts.routing, range(self.logits.shape[-1]), ids, weights),))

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


@dataclass(eq=False)
class _ExpertsCall(Call):
    """All of a mixture but the choice of experts."""

    x: Tensor
    out: Eager[Mutable[Tensor | None]]  # a graph copies the result there
    gate: Gate
    gate_up: Weight
    down: Weight
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    residual: Tensor | None
    shared: Tensor | None  # the shared expert's result
    shared_logits: Tensor | None  # [..., 1]

    def check(self) -> None:
        x = self.x
        self.gate.check()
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
        for name, shape, dtypes, meaning in (
            ("gate_up_bias", (experts, rows), (x.dtype, torch.float32), "one value for each row of gate_up"),
            ("down_bias", (experts, hidden), (x.dtype, torch.float32), "one value for each row of down"),
            ("residual", x.shape, (x.dtype,), "that of x"),
            ("out", x.shape, (x.dtype,), "that of x"),
        ):
            if (tensor := getattr(self, name)) is not None:
                check_tensor(name, tensor, dtypes, x.device)
                check_shape(name, tensor, shape, meaning)
        if self.down_bias is not None and not rows:
            raise ValueError("down_bias is given, but the experts have an I of 0")

    def check_limits(self) -> None:
        checks.check_matrix_extents("x", self.x)
        checks.check_matrix_extents("gate_up", self.gate_up)
        checks.check_matrix_extents("down", self.down)

    def check_overlap(self, written: int, other: int) -> None:
        (out, tensor), name = (self.tensors()[slot] for slot in (written, other)), self.names()[other]
        if overlap(out, tensor) and not (name in ("x", "residual") and same_elements(out, tensor)):
            raise ValueError(f"out overlaps {name}; it may share memory only by being exactly x or residual")

    def fallback_reason(self) -> str | None:
        inner, format = self.down.shape[2], format_of(self.gate_up)
        if format and not self.gate.interleaved and not format.can_narrow(ROWS, inner):
            needed = f"the kernels need a multiple of {format.granularity[ROWS]}"
            return f"gate_up is {format.name} and has an I of {inner}, and {needed}"
        return _fallback_reason("gate_up", self.gate_up) or _fallback_reason("down", self.down)

    def stages(self, target: Target) -> Stages:
        raise NotImplementedError

    def plan(self, target: Target) -> Plan:
        return self.stages(target).plan()

    def every_kernel(self, target: Target) -> Iterator[Kernel]:
        return self.stages(target).every_kernel()

    def empty(self) -> Tensor:
        return super().empty() if self.out is None else self.out

    def launch(self, runner: Runner, addresses: list[int]) -> Tensor:
        return runner.run(addresses, self.numbers() if runner.takes_numbers else (), self.out)

    def trace(self) -> Tensor:
        return super().trace() if self.out is None else self.out.copy_(super().trace())


@op("moe")
class MoeCall(_ExpertsCall):
    ids: Tensor
    weights: Tensor

    stages = moe_stages

    def check(self) -> None:
        super().check()
        x, ids = self.x, self.ids
        check_tensor("ids", ids, INDICES, x.device)
        if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
            raise ValueError(f"ids has shape {list(ids.shape)}, but must be x's {list(x.shape[:-1])} and then top_k")
        check_tensor("weights", self.weights, (x.dtype, torch.float32), x.device)
        check_shape("weights", self.weights, ids.shape, "that of ids")

    def check_limits(self) -> None:
        super().check_limits()
        checks.check_extent("ids", self.ids.numel(), "elements")

    def reference(self) -> Tensor:
        return reference.moe(self, self.x, self.ids, self.weights)


@op("routed_moe")
class RoutedCall(_ExpertsCall):
    """The engine's: `wl.moe` of `norm(x)`, by `wl.route` of the logits. It reads the router and the gain early."""

    logits: Tensor | None
    routing: Routing
    norm: Norm | None = None
    first: int = 0  # the expert with which gate_up and down begin. Those that they lack add nothing.
    router: Tensor | None = None  # in place of the logits, where `kernels.can_project` and the norm is RMS, with a gain
    router_bias: Tensor | None = None

    operator, stages = "moe", routed_stages

    def check(self) -> None:
        super().check()
        self.routing.check_choice(self.count)

    @property
    def count(self) -> int:
        """Of the experts, held or not."""
        return cast(Tensor, self.logits).shape[-1] if self.router is None else self.router.shape[0]

    def fallback_reason(self) -> str | None:
        return super().fallback_reason() or _routing_fallback_reason(self.count, self.routing)

    def reference(self) -> Tensor:
        x, logits = normalise(self.x, self.norm) if self.norm else self.x, self.logits
        if self.router is not None:
            logits = multiply(x, self.router) + (0 if self.router_bias is None else self.router_bias)
        ids, weights = reference.route(cast(Tensor, logits), self.routing)
        ids = (ids - self.first).masked_fill(ids >= self.first + self.down.shape[0], -1)
        return reference.moe(self, x, ids, weights)

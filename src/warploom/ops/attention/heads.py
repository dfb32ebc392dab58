"""A matrix for each head, with which latent attention takes queries into the latent's space, and results out of it."""

import torch
from torch import Tensor

from warploom.gemm.build import build
from warploom.gemm.cost import choose
from warploom.gemm.policies.operand_b import Segment
from warploom.gemm.problem import Problem
from warploom.gemm.program import ACCUMULATOR, Program
from warploom.ops.call import Call
from warploom.ops.dispatch import dispatch
from warploom.ops.op import op
from warploom.runtime.arguments import TensorMap
from warploom.runtime.checks import FLOATS, check_axes, check_extent, check_shape, check_tensor
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Plan
from warploom.runtime.precision import exact_dtype
from warploom.runtime.target import Target


def linear_by_head(x: Tensor, weight: Tensor, *, by_token: bool) -> Tensor:
    """x [tokens, heads, K] times weight [heads, N, K], which no kernel in flight may write, as [tokens, heads, N].

    by_token: whether the result is contiguous. It is otherwise stored by head, which is quicker to write.
    """
    return dispatch(_ByHeadCall(x.transpose(0, 1), weight, by_token)).transpose(0, 1)


@op("linear_by_head")
class _ByHeadCall(Call):
    x: Tensor
    weight: Tensor
    by_token: bool

    operator = "grouped_linear"

    def check(self) -> None:
        x, weight = self.x, self.weight
        check_tensor("x", x, FLOATS)
        check_tensor("weight", weight, (x.dtype,), x.device)
        check_axes("x", x, "heads", "tokens", "K")
        check_axes("weight", weight, "heads", "N", "K")
        check_shape("weight", weight, (x.shape[0], weight.shape[1], x.shape[2]), "x's heads, N, and x's K")

    def check_limits(self) -> None:
        check_extent("x", self.x.shape[:2].numel(), "tokens times heads")

    def fallback_reason(self) -> str | None:
        x, weight = Layout.of(self.x, 0), Layout.of(self.weight, 1)
        if TensorMap.can_address_axes(x) and any(map(TensorMap.can_address_axes, (weight, weight.transposed()))):
            return None
        return "the heads of latent attention do not start at multiples of 16 bytes"

    def result(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (*self.x.shape[:2], self.weight.shape[1]), self.x.dtype

    def strides(self) -> tuple[int, ...] | None:
        heads, width, _ = self.weight.shape
        return (width, heads * width, 1) if self.by_token else None

    def reference(self) -> Tensor:
        exact = exact_dtype(self.x.dtype)
        return self.empty().copy_(self.x.to(exact) @ self.weight.to(exact).mT)

    def _problem(self) -> Problem:
        call, out = self.layouts(), self.result_layout()
        segment = Segment(0, out.shape[-1], ((call.weight,),), (None,))
        program = Program(((ACCUMULATOR, 0),), ())
        return Problem(call.x, (segment,), call.x.shape[-1], program, out, constant_weight=True, batched=True)

    def plan(self, target: Target) -> Plan:
        problem = self._problem()
        return Plan((build(problem, choose(problem, target)),))

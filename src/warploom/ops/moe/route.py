"""`wl.route`: each token's experts and their weights, from a router's logits."""

from typing import Any

import torch
from torch import Tensor

from warploom.ops.call import Call
from warploom.ops.dispatch import dispatch
from warploom.ops.fallback import KERNEL_DTYPES
from warploom.ops.fields import Size
from warploom.ops.moe import kernels, reference
from warploom.ops.op import op
from warploom.runtime import checks
from warploom.runtime.launch import Runner
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Plan
from warploom.runtime.precision import exact_dtype
from warploom.runtime.target import Target


def route(logits: Tensor, top_k: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """An fp32 softmax over all the experts, and then its top_k: int64 ids and fp32 weights, each [..., top_k].

    The best expert comes first, and ties go to the lowest id. A row with a NaN has distinct ids and NaN weights.

    logits: [..., experts], with any strides.
    top_k: from 1 to the number of experts.
    renormalize: scale each token's weights to add up to 1.
    """
    if type(top_k) is not int and not isinstance(top_k, torch.SymInt):
        top_k = checks.whole("top_k", top_k)
    if type(renormalize) is not bool:
        checks.check_flag("renormalize", renormalize)
    return dispatch(RouteCall(logits, top_k, bool(renormalize)))


@op("route", results=2)
class RouteCall(Call):
    logits: Tensor
    top_k: Size
    renormalize: bool = True

    kernel_dtypes = (*KERNEL_DTYPES, torch.float32)

    def check(self) -> None:
        checks.check_tensor("logits", self.logits, checks.FLOATS)
        if self.logits.dim() == 0:
            raise ValueError("logits has shape [], but must be [..., experts]")
        if not 1 <= self.top_k <= self.logits.shape[-1]:
            raise ValueError(f"top_k is {self.top_k}, but must be from 1 to logits' {self.logits.shape[-1]} experts")

    def check_limits(self) -> None:
        checks.check_matrix_extents("logits", self.logits)

    def fallback_reason(self) -> str | None:
        return kernels.experts_fallback_reason(self.logits.shape[-1])

    def plan(self, layouts: Any, target: Target) -> Plan:
        shape, dtype = self.result()
        ids, weights = Layout.dense(1, shape, torch.int64), Layout.dense(2, shape, dtype)
        return Plan((kernels.route(layouts.logits, self.renormalize, ids, weights),))

    def result(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (*self.logits.shape[:-1], self.top_k), exact_dtype(self.logits.dtype)

    def _ids(self) -> Tensor:
        return self.logits.new_empty(self.result()[0], dtype=torch.int64)

    def empty(self) -> tuple[Tensor, Tensor]:
        return self._ids(), super().empty()

    def reference(self) -> tuple[Tensor, Tensor]:
        return reference.route(self.logits, self.top_k, self.renormalize)

    def launch(self, runner: Runner, addresses: list[int]) -> tuple[Tensor, Tensor]:
        ids = self._ids()
        return ids, runner([*addresses, ids.data_ptr()], (), None)

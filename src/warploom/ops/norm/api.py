"""`wl.Norm`: RMSNorm and LayerNorm over the last dimension, alone or as an argument of `wl.linear`."""

from dataclasses import dataclass
from typing import Any

import torch

from warploom.ops.call import Call
from warploom.ops.dispatch import dispatch
from warploom.ops.fields import Mutable, Runtime
from warploom.ops.norm.plan import norm_layout, plan_norm
from warploom.ops.op import op
from warploom.runtime.checks import FLOATS, check_eps, check_matrix_extents, check_number, check_shape, check_tensor
from warploom.runtime.launch import Runner
from warploom.runtime.plan import Plan
from warploom.runtime.precision import exact_dtype
from warploom.runtime.target import Target


@dataclass(frozen=True, eq=False)
class Norm:
    """A norm and its parameters, which are read live. Make one with `Norm.rms` or `Norm.layer`."""

    _centre: bool
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: Runtime[float]
    offset: Runtime[float]

    @classmethod
    def rms(cls, weight: torch.Tensor | None, eps: float, *, offset: float = 0.0) -> "Norm":
        """x / sqrt(mean(x²) + eps) * (weight + offset), all in fp32. Gemma's offset is 1.

        weight: [x.shape[-1]], of x's dtype or fp32, or None for ones.
        """
        return cls(False, weight, None, eps, offset)

    @classmethod
    def layer(cls, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float) -> "Norm":
        """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, all in fp32.

        weight, bias: [x.shape[-1]], of x's dtype or fp32, or None.
        """
        return cls(True, weight, bias, eps, 0.0)

    def __post_init__(self) -> None:
        if type(self.eps) is not float or type(self.offset) is not float or not self.eps >= 0:
            check_number("offset", self.offset)
            check_eps("eps", self.eps)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """The normalised x: contiguous, and of x's dtype."""
        return dispatch(NormCall(x, self))


def normalise(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    """The reference."""
    h = x.to(exact_dtype(x.dtype))
    if norm._centre:
        h = h - h.mean(-1, keepdim=True)
    h = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + norm.eps)
    h = h * ((1 if norm.weight is None else norm.weight.to(h.dtype)) + norm.offset)
    if norm.bias is not None:
        h = h + norm.bias.to(h.dtype)
    return h.to(x.dtype).contiguous()


def check_parameters(name: str, norm: Norm | None, x_name: str, x: torch.Tensor, width: str) -> None:
    """width: what the caller calls x's last dimension."""
    for part, tensor in () if norm is None else (("weight", norm.weight), ("bias", norm.bias)):
        if tensor is not None:
            check_tensor(f"{name}'s {part}", tensor, (x.dtype, torch.float32), x.device, x_name)
            check_shape(f"{name}'s {part}", tensor, x.shape[-1:], width)


def check_input(x: Any, norm: Norm | None) -> None:
    check_tensor("x", x, FLOATS)
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension")
    check_parameters("norm", norm, "x", x, "x's last dimension")


@op("norm")
class NormCall(Call):
    x: torch.Tensor
    norm: Norm

    def check(self) -> None:
        check_input(self.x, self.norm)

    def check_limits(self) -> None:
        check_matrix_extents("x", self.x)

    def reference(self) -> torch.Tensor:
        return normalise(self.x, self.norm)

    def plan(self, target: Target) -> Plan:
        layouts = self.layouts()
        return Plan((plan_norm(layouts.x, norm_layout(layouts.norm), self.result_layout()),))


def add_norm(
    total: torch.Tensor, x: torch.Tensor, norm: Norm, scale: torch.Tensor | None = None, next_norm: Norm | None = None
) -> torch.Tensor:
    """total = (total + norm(x)) * scale, for a contiguous `total` and a scale of one element.

    Returns `total`, or what the RMSNorm `next_norm` makes of it.
    """
    normed = None if next_norm is None else torch.empty_like(total)
    dispatch(_AddNormCall(total, normed, x, norm, scale, next_norm))
    return total if normed is None else normed


@op("add_norm", results=0)
class _AddNormCall(Call):
    total: Mutable[torch.Tensor]
    normed: Mutable[torch.Tensor | None]
    x: torch.Tensor
    norm: Norm
    scale: torch.Tensor | None
    next_norm: Norm | None

    operator = "norm"

    def check(self) -> None:
        check_input(self.x, self.norm)
        check_tensor("total", self.total, (self.x.dtype,), self.x.device)
        check_shape("total", self.total, self.x.shape, "x's")
        check_parameters("next_norm", self.next_norm, "x", self.x, "x's last dimension")
        if not self.total.is_contiguous() or (self.next_norm and self.next_norm._centre):
            raise ValueError("total must be contiguous, and next_norm an RMSNorm")

    def check_limits(self) -> None:
        check_matrix_extents("x", self.x)

    def reference(self) -> None:
        result = self.total.to(exact_dtype(self.x.dtype)) + normalise(self.x, self.norm)
        self.total.copy_(result if self.scale is None else result * self.scale)
        if self.normed is not None and self.next_norm:
            self.normed.copy_(normalise(self.total, self.next_norm))

    def plan(self, target: Target) -> Plan:
        call = self.layouts()
        options = {"factor": call.scale, "next_norm": norm_layout(call.next_norm), "normed": call.normed}
        return Plan((plan_norm(call.x, norm_layout(call.norm), call.total, adds=True, **options),))

    def launch(self, runner: Runner, addresses: list[int]) -> None:
        runner.run(addresses, self.numbers(), self.total)

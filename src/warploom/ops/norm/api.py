"""`wl.Norm`: RMSNorm and LayerNorm over the last dimension, alone or as an argument of `wl.linear`."""

from dataclasses import dataclass
from typing import Any

import torch

from warploom.gemm.norm import NormLayout
from warploom.ops import fallback, gradients, library
from warploom.ops.norm.plan import plan_norm
from warploom.ops.norm.reference import normalise
from warploom.runtime.checks import FLOATS, check_eps, check_matrix_extents, check_number, check_shape, check_tensor
from warploom.runtime.launch import Runner, RunnerCache, signature
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Plan, dry_runs
from warploom.runtime.settings import settings
from warploom.runtime.tracing import being_traced, intercepted

_remembered = RunnerCache()


@dataclass(frozen=True, eq=False)
class Norm:
    """A norm and its parameters, which are read live. Make one with `Norm.rms` or `Norm.layer`."""

    _centre: bool
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: float
    offset: float

    @classmethod
    def rms(cls, weight: torch.Tensor | None, eps: float, *, offset: float = 0.0) -> "Norm":
        """x / sqrt(mean(x²) + eps) * (weight + offset), all in fp32. Gemma's offset is 1."""
        return cls(False, weight, None, eps, offset)

    @classmethod
    def layer(cls, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float) -> "Norm":
        """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, all in fp32."""
        return cls(True, weight, bias, eps, 0.0)

    def __post_init__(self) -> None:
        if type(self.eps) is not float or type(self.offset) is not float or not self.eps >= 0:
            check_number("offset", self.offset)
            check_eps("eps", self.eps)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """The normalised x: contiguous, and of x's dtype."""
        tensors = x, self.weight, self.bias
        traced = torch.compiler.is_dynamo_compiling() or intercepted(tensors)
        if traced or not fallback.all_plain(tensors):
            check_norm(x, self.weight, self.bias)
            traced = traced or being_traced(tensors)
        arguments = x, self._centre, self.weight, self.bias, self.eps, self.offset
        if traced:
            return library.in_graph(torch.ops.warploom.norm, tensors, *arguments)
        if not (wanting := gradients.wanting_gradients(tensors)):
            return _run(*arguments)
        with torch.no_grad():
            result = _run(*arguments)
        return gradients.GradientGuard.apply(result, *wanting)


def check_norm(x: Any, weight: Any, bias: Any) -> None:
    check_tensor("x", x, FLOATS)
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension")
    for name, tensor in (("norm's weight", weight), ("norm's bias", bias)):
        if tensor is not None:
            check_tensor(name, tensor, (x.dtype, torch.float32), x.device)
            check_shape(name, tensor, x.shape[-1:], "x's last dimension")


def _plan(x: torch.Tensor, centre: bool, weight: torch.Tensor | None, bias: torch.Tensor | None) -> Plan:
    layout = Layout.of(x, 0)
    norm = NormLayout.of(centre, weight, bias, first_slot=1, first_number=0)
    return Plan((plan_norm(layout, norm, Layout.dense(3, layout.shape, x.dtype)),) if x.numel() else ())


def _run(
    x: torch.Tensor, centre: bool, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float, offset: float
) -> torch.Tensor:
    key: list[Any] = [centre]
    addresses = signature((x, weight, bias), key)
    runner = _remembered.runners.get(tuple(key)) if addresses and "norm" not in settings.disable else None
    if runner is None:
        check_norm(x, weight, bias)
        check_matrix_extents("x", x)
        if not fallback.has_kernel("norm", x, plain=bool(addresses)):
            _collect_kernels(x, centre, weight, bias)
            return normalise(x, centre, weight, bias, eps, offset)
        runner = _remembered.add(tuple(key), Runner(_plan(x, centre, weight, bias), x.device, tuple(x.shape), x.dtype))
    assert addresses
    return runner(addresses, (eps, offset), None)


def _collect_kernels(x: torch.Tensor, centre: bool, weight: torch.Tensor | None, bias: torch.Tensor | None) -> None:
    if dry_runs and x.dtype in fallback.KERNEL_DTYPES:
        dry_runs[-1].kernels.update(_plan(x, centre, weight, bias).kernels)


def _fake(x: torch.Tensor, centre: bool, weight: Any, bias: Any, eps: float, offset: float) -> torch.Tensor:
    if x.device.type == "meta":
        _collect_kernels(x, centre, weight, bias)
    return x.new_empty(x.shape)


library.define(
    "norm(Tensor x, bool centre, Tensor? weight, Tensor? bias, float eps, float offset) -> Tensor", _run, _fake
)

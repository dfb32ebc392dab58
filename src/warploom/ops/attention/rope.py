"""`wl.Rope`: rotary position embedding, alone or as an argument of `wl.paged_attention`."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from warploom.ops.attention import reference
from warploom.ops.attention.kernels.plan import plan_rotate
from warploom.ops.attention.problem import LARGEST_HEAD, Rotate, Tables
from warploom.ops.call import Call, define, dispatch
from warploom.runtime import checks
from warploom.runtime.checks import FLOATS, INDICES, check_extent, check_tensor
from warploom.runtime.launch import Runner
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Plan
from warploom.runtime.target import Target


@dataclass(frozen=True, eq=False)
class Rope:
    """A rotation and its tables, which are read live.

    cos, sin: [positions, rotated / 2]. The first `rotated` elements of each head turn, and the rest pass.
    interleaved: element 2i turns with 2i + 1, as in GPT-J, rather than i with i + rotated / 2, as in Llama.
    """

    cos: Tensor
    sin: Tensor
    _: KW_ONLY
    interleaved: bool = False

    def __post_init__(self) -> None:
        checks.check_flag("interleaved", self.interleaved)
        _check_table_shapes(self.cos, self.sin)

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """x [..., heads, dim] turned in fp32: new, contiguous and of x's dtype.

        positions: integers that broadcast against x.shape[:-2]. A negative one gives NaN. So does one past the tables
            on a GPU, and on a CPU it raises IndexError.
        """
        return dispatch(RopeCall(x, positions, self.cos, self.sin, bool(self.interleaved)))


def _check_table_shapes(cos: Any, sin: Any) -> None:
    check_tensor("rope's cos", cos, FLOATS)
    check_tensor("rope's sin", sin, FLOATS)
    if cos.dim() != 2 or cos.numel() == 0:
        raise ValueError(f"rope's cos has shape {list(cos.shape)}, but must be [positions, rotated / 2] and not empty")
    checks.check_shape("rope's sin", sin, cos.shape, "that of cos")


def check_tables(cos: Any, sin: Any, name: str, x: Tensor) -> None:
    _check_table_shapes(cos, sin)
    check_tensor("rope's cos", cos, (x.dtype, torch.float32), x.device, name)
    check_tensor("rope's sin", sin, (x.dtype, torch.float32), x.device, name)
    if 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"rope's tables have {cos.shape[1]} columns, more than half of {name}'s head size of {x.shape[-1]}; "
            "give each angle once, as in cos[:, : dim // 2]"
        )


@dataclass
class RopeCall(Call):
    x: Tensor
    positions: Tensor
    cos: Tensor
    sin: Tensor
    interleaved: bool

    operator = "rope"
    names = "x", "positions", "rope's cos", "rope's sin"

    def tensors(self) -> tuple[Any, ...]:
        return self.x, self.positions, self.cos, self.sin

    def options(self) -> list[Any]:
        return [self.operator, self.interleaved]

    def check(self) -> None:
        x = self.x
        check_tensor("x", x, FLOATS)
        if x.dim() < 2:
            raise ValueError(f"x has shape {list(x.shape)}, but must be [..., heads, dim]")
        check_tensor("positions", self.positions, INDICES, x.device)
        checks.check_broadcasts("positions", self.positions, x.shape[:-2], "x's dimensions before [heads, dim],")
        check_tables(self.cos, self.sin, "x", x)

    def check_limits(self) -> None:
        check_extent("x", math.prod(self.x.shape[:-1]), "tokens times heads")
        check_extent("rope's cos", self.cos.shape[0], "positions")

    def fallback_reason(self) -> str | None:
        dim = self.x.shape[-1]
        if dim % 2 == 0 and dim <= LARGEST_HEAD:
            return None
        return f"the head size is {dim}, and the kernel takes even ones up to {LARGEST_HEAD}"

    def plan(self, layouts: list[Any], device: Target) -> Plan:
        x, positions, cos, sin = layouts
        out = Layout.dense(len(layouts), x.shape, x.dtype)
        return plan_rotate(Rotate(x, positions.expand(x.shape[:-2]), Tables(cos, sin, self.interleaved), out))

    def empty(self) -> Tensor:
        return self.x.new_empty(self.x.shape)

    def reference(self) -> Tensor:
        if self.x.is_cpu:
            rows = len(self.cos)
            reference.refuse("positions", self.positions >= rows, f"is past the {rows} positions of rope's tables")
        return reference.rotate(self.x, self.positions, self.cos, self.sin, self.interleaved)

    def node(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return torch.ops.warploom.rope, (*self.tensors(), self.interleaved)

    def launch(self, runner: Runner, addresses: list[int]) -> Tensor:
        return runner(addresses, (), None)


define("rope(Tensor x, Tensor positions, Tensor cos, Tensor sin, bool interleaved) -> Tensor", RopeCall)

"""`wl.Rope`: rotary position embedding, alone or as an argument of `wl.paged_attention`."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from warploom.ops.attention import reference
from warploom.ops.attention.kernels.plan import plan_rotate
from warploom.ops.attention.kernels.shapes import LARGEST_HEAD
from warploom.ops.call import Call
from warploom.ops.dispatch import dispatch
from warploom.ops.op import op
from warploom.runtime import checks
from warploom.runtime.checks import FLOATS, INDICES, check_extent, check_tensor
from warploom.runtime.plan import Plan
from warploom.runtime.target import Target


@dataclass(frozen=True, eq=False)
class Rope:
    """A rotation and its tables, which are read live.

    cos, sin: [positions, rotated / 2]. The first `rotated` elements of each head turn, and the rest pass.
    interleaved: element 2i turns with 2i + 1, as in GPT-J, rather than i with i + rotated / 2, as in Llama.
    query_scale: fp32 [positions], by which `wl.paged_attention` also multiplies q. A call of the Rope only turns.
    """

    cos: Tensor
    sin: Tensor
    _: KW_ONLY
    interleaved: bool = False
    query_scale: Tensor | None = None

    def __post_init__(self) -> None:
        checks.check_flag("interleaved", self.interleaved)
        _check_table_shapes(self.cos, self.sin)

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """x [..., heads, dim] turned in fp32: new, contiguous and of x's dtype.

        positions: integers that broadcast against x.shape[:-2]. A negative one gives NaN. So does one past the tables
            on a GPU, and on a CPU it raises IndexError.
        """
        return dispatch(RopeCall(x, positions, self if self.query_scale is None else replace(self, query_scale=None)))


def _check_table_shapes(cos: Any, sin: Any) -> None:
    check_tensor("rope's cos", cos, FLOATS)
    check_tensor("rope's sin", sin, FLOATS)
    if cos.dim() != 2 or cos.numel() == 0:
        raise ValueError(f"rope's cos has shape {list(cos.shape)}, but must be [positions, rotated / 2] and not empty")
    checks.check_shape("rope's sin", sin, cos.shape, "that of cos")


def check_rope(rope: Rope, name: str, x: Tensor) -> None:
    cos, sin = rope.cos, rope.sin
    _check_table_shapes(cos, sin)
    check_tensor("rope's cos", cos, (x.dtype, torch.float32), x.device, name)
    check_tensor("rope's sin", sin, (x.dtype, torch.float32), x.device, name)
    if rope.query_scale is not None:
        check_tensor("rope's query_scale", rope.query_scale, (torch.float32,), x.device, name)
        checks.check_shape("rope's query_scale", rope.query_scale, cos.shape[:1], "one for each position")
    if 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"rope's tables have {cos.shape[1]} columns, more than half of {name}'s head size of {x.shape[-1]}; "
            "give each angle once, as in cos[:, : dim // 2]"
        )


@op("rope")
class RopeCall(Call):
    x: Tensor
    positions: Tensor
    rope: Rope

    def check(self) -> None:
        x = self.x
        check_tensor("x", x, FLOATS)
        checks.check_axes("x", x, "...", "heads", "dim")
        check_tensor("positions", self.positions, INDICES, x.device)
        checks.check_broadcasts("positions", self.positions, x.shape[:-2], "x's dimensions before [heads, dim],")
        check_rope(self.rope, "x", x)

    def check_limits(self) -> None:
        check_extent("x", math.prod(self.x.shape[:-1]), "tokens times heads")
        check_extent("rope's cos", self.rope.cos.shape[0], "positions")

    def fallback_reason(self) -> str | None:
        dim = self.x.shape[-1]
        if dim % 2 == 0 and dim <= LARGEST_HEAD:
            return None
        return f"the head size is {dim}, and the kernel takes even ones up to {LARGEST_HEAD}"

    def reference(self) -> Tensor:
        rows = len(self.rope.cos)
        checks.check_indices("positions", self.positions >= rows, f"is past the {rows} positions of rope's tables")
        return reference.rotate(self.x, self.positions, self.rope)

    def plan(self, target: Target) -> Plan:
        return plan_rotate(self.layouts())

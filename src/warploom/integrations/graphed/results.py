"""Which axes of a function's results follow the batch and the length, found by comparing runs at two sizes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from warploom.integrations.graphed.arguments import CONSTANTS, ROWS, Pattern, corner

_ROUNDING = 0.05  # of a result's norm: more than another choice of 16-bit kernels explains


class Results:
    """What one run returned."""

    def __init__(self, returned: Any) -> None:
        self.leaves, self.structure = tree_flatten(returned)
        for leaf in self.leaves:
            if not isinstance(leaf, (Tensor, *CONSTANTS)):
                raise TypeError(
                    f"the function returns a {type(leaf).__name__}, which graphed cannot copy: return tensors and "
                    "plain values in tuples, lists or dicts (a Transformers model needs use_cache=False)"
                )
        self.tensors: list[Tensor] = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.shapes: list[Pattern] = [tuple(tensor.shape) for tensor in self.tensors]
        self.form = self.structure, [leaf.dim() if isinstance(leaf, Tensor) else repr(leaf) for leaf in self.leaves]


def mark_axis(patterns: list[Pattern], axis: str, full: Results, size: int, other: Results, fewer: int) -> None:
    """Put `axis` in the patterns wherever the run at `size` and the run at `fewer` differ."""
    what = "batch" if axis == ROWS else axis
    if full.form != other.form:
        raise ValueError(
            f"the structure, numbers of axes or plain values of the function's results differ between {what} {fewer} "
            f"and {what} {size}, so padding would change them"
        )
    for index, (large, small) in enumerate(zip(full.shapes, other.shapes, strict=True)):
        pairs = list(zip(large, small, strict=True))
        found = f"result {index} has shape {list(small)} at {what} {fewer} and {list(large)} at {what} {size}"
        if any(a != b and (a, b) != (size, fewer) for a, b in pairs):
            raise ValueError(f"{found}, so graphed cannot cut the padding off: an axis must be the {what} or be fixed")
        if axis == ROWS and large == small:
            raise ValueError(f"{found}: it has no batch axis, so padding could enter it. Reduce over rows outside")
        patterns[index] = tuple(old if a == b else axis for old, (a, b) in zip(patterns[index], pairs, strict=True))


def distance(plain: Sequence[Tensor], padded: Sequence[Tensor]) -> float:
    """The largest relative difference, or 0 for rounding. Integers are left out: rounding may move an argmax."""
    worst = 0.0
    for wanted, whole in zip(plain, padded, strict=True):
        if wanted.is_floating_point() or wanted.is_complex():
            exact = torch.complex128 if wanted.is_complex() else torch.float64
            a, b = (t.to(exact).nan_to_num(0, 0, 0) for t in (wanted, corner(whole, wanted.shape)))
            worst = max(worst, float((a - b).norm() / torch.maximum(a.norm(), b.norm()).clamp_min(1e-30)))
    return worst if worst > _ROUNDING else 0.0

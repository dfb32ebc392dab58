"""FP8 weights and activations, against cuBLAS on the 16-bit weight and Inductor around torch._scaled_mm."""

from torch import Tensor

from warploom.bench.suite import Random, Suite, Variant, inductor
from warploom.bench.suites.w8a8 import SHAPES
from warploom.bench.suites.w8a16 import quantised
from warploom.bench.timing import Function
from warploom.torch_private import baselines


def _scaled_mm(x: Tensor, _: Tensor, data: Tensor, scales: Tensor) -> Tensor:
    """Like ours, it promotes its partial sums to fp32."""
    steps = x.abs().amax(1, keepdim=True).float() / 448
    return baselines.scaled_mm((x / steps).to(data.dtype), data.T, steps, scales[None], out_dtype=x.dtype)


def _peers(random: Random, m: int, n: int, k: int) -> dict[str, Function]:
    return {"inductor": inductor(_scaled_mm)} if n % 16 == k % 16 == 0 else {}  # it refuses other shapes


SUITE = Suite("MxNxK", {"plain": Variant(quantised("fp8", _peers), SHAPES)})

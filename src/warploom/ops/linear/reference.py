"""The meaning of `wl.linear`, in plain PyTorch."""

from typing import Any

import torch

from warploom.formats.packed import multiply
from warploom.gemm.program import PRIMITIVES
from warploom.ops.norm.api import normalise
from warploom.runtime.precision import exact_dtype


def reference(call: Any) -> torch.Tensor:
    """Of a LinearCall. The caller turns autocast off."""
    x, norm, exact = call.x, call.norm, exact_dtype(call.x.dtype)
    if norm is not None:
        x = normalise(x, norm)
    blocks = [multiply(x, weight) for weight in call.weights]
    if len(call.biases) != len(blocks):
        blocks = [torch.cat(blocks, -1)]
    biases = call.biases or (None,)
    h = torch.cat([block if bias is None else block + bias for block, bias in zip(blocks, biases, strict=True)], -1)

    h, up = h.tensor_split(2, -1) if call.gated else (h, None)
    if call.activation is not None:
        h = PRIMITIVES[call.activation].reference(h)
    for factor in (up, call.factor, None if call.scale is None else call.scale.to(exact)):
        h = h if factor is None else h * factor
    if call.residual is not None:
        h = h + call.residual.to(exact)
    if call.program is not None:
        h = call.program.evaluate([h], call.operands)
    # Always a copy: a program may return one of its operands.
    return (h.new_empty(h.shape, dtype=call.result()[1]) if call.out is None else call.out).copy_(h)

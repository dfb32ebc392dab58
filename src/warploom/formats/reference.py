"""The meaning of a product with a weight of any form, in plain PyTorch."""

from collections.abc import Sequence

from torch import Tensor

from warploom.formats.quantized import QuantizedWeight, quantize_rows
from warploom.formats.sparse import SparseWeight
from warploom.formats.stored import QUANTISED, Stored
from warploom.gemm.problem import Form
from warploom.runtime.precision import exact_dtype


def assemble(form: Form, data: Tensor, sides: Sequence[Tensor], shape: Sequence[int]) -> Stored:
    return (QuantizedWeight if form.kind in QUANTISED else SparseWeight)._of(form, data, sides, shape)


def multiply(x: Tensor, weight: Tensor | Stored) -> Tensor:
    """x @ weight.T in fp32 or better, for a weight [N, K]. The caller turns autocast off."""
    exact = exact_dtype(x.dtype)
    if isinstance(weight, SparseWeight):
        weight = weight.to_dense()
    if isinstance(weight, Tensor):
        return x.to(exact) @ weight.to(exact).T
    assert isinstance(weight, QuantizedWeight)
    x, row_scales = quantize_rows(x, dtype) if (dtype := weight._form.activations) else (x, None)
    h = x.to(exact) @ (weight.dequantize(exact) if weight.block else weight.data.to(exact)).T
    if row_scales is not None:
        h = h * row_scales[..., None]
    return h if weight.block else h * weight.scales

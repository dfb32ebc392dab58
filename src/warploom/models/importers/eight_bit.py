"""INT8 or FP8 values beside their scales, as most tools store them."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from warploom.formats.api import QuantizedWeight, unwrap
from warploom.formats.chunks import refuse
from warploom.formats.format import Shape
from warploom.formats.packed import PackedWeight
from warploom.gemm.policies.operand_b import SCALE_BLOCK
from warploom.models.importers.layout import Layout, Role, Tensors
from warploom.runtime.checks import FLOATS
from warploom.runtime.integers import ceil_div

TENSOR, ROW, BLOCK = "tensor", "channel", "block"  # what shares a scale
BLOCK_SHAPE = [SCALE_BLOCK, SCALE_BLOCK]


def scale_shapes(strategy: str, shape: Shape) -> list[Shape]:
    *experts, rows, columns = shape
    blocks = ceil_div(rows, SCALE_BLOCK), ceil_div(columns, SCALE_BLOCK)
    tails: dict[str, list[Shape]] = {TENSOR: [(), (1,), (1, 1)], ROW: [(rows, 1), (rows,)], BLOCK: [blocks]}
    return [(*experts, *tail) for tail in tails[strategy]]


@dataclass(frozen=True)
class EightBit(Layout):
    scheme: str
    dtype: torch.dtype
    strategies: Collection[str]  # those that the configuration allows
    static: bool = False  # whether the activations' scale is stored

    k_block = SCALE_BLOCK

    def roles(self, shape: Shape) -> dict[str, Role]:
        shapes = [each for strategy in self.strategies for each in scale_shapes(strategy, shape)]
        roles = {
            "weight": Role([self.dtype], [shape]),
            # Whatever that name suggests, the values are multiplied by them.
            "weight_scale": Role([*FLOATS, torch.float8_e8m0fnu], shapes, synonyms=("weight_scale_inv",)),
            "weight_zero_point": Role([self.dtype, torch.int8], shapes, required=False),
        }
        if self.static:  # they are not used, since each token gets a scale of its own
            roles["input_scale"] = Role(FLOATS, scale_shapes(TENSOR, shape), synonyms=("activation_scale",))
            roles["input_zero_point"] = Role([self.dtype, torch.int8], scale_shapes(TENSOR, shape), required=False)
        return roles

    def check(self, tensors: Tensors, shape: Shape) -> None:
        if (zeros := tensors.get("weight_zero_point")) is not None:
            refuse("weight_zero_point", zeros.float(), lambda chunk: chunk != 0, "but the weights must be symmetric")

    def pack(self, tensors: Tensors, shape: Shape) -> PackedWeight:
        values, scales = tensors["weight"], tensors["weight_scale"]
        blocks = BLOCK in self.strategies and scales.shape in scale_shapes(BLOCK, shape)
        return unwrap(QuantizedWeight(values, scales, self.scheme, block=BLOCK_SHAPE if blocks else None))

"""2:4 sparsity. Rows are padded with zeros to whole K blocks.

data: [N, padded K / 2], the two kept values of each four, in order.
metadata: int16 [K blocks, N, 8]. Each nibble, lowest first, has the indices of two kept values: i0 | i1 << 2, i0 < i1.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.formats.chunks import check_finite, chunks, dense_rows, refuse
from warploom.formats.format import Part, Parts, Shape, View, WeightFormat
from warploom.gemm.policies import operand_b
from warploom.runtime.checks import first_true
from warploom.runtime.integers import ceil_div

K_BLOCK = 128
# For each set of non-zeros in a four, as bits: the two indices to keep, with zeros making up the number.
_KEPT = [sorted(sorted(range(4), key=lambda index: -(bits >> index & 1))[:2]) for bits in range(16)]


def _indices(metadata: Tensor) -> Tensor:
    """[..., 8] to [..., 8, 4, 2]"""
    shifts = torch.arange(0, 16, 2, dtype=torch.int16, device=metadata.device)
    return (metadata[..., None] >> shifts & 3).unflatten(-1, (4, 2))


class TwoFour(WeightFormat):
    granularity = 1, None

    def shapes(self, shape: Shape, values: Tensor) -> Sequence[Shape]:
        rows, blocks = shape[0], ceil_div(shape[1], K_BLOCK)
        return (rows, blocks * K_BLOCK // 2), (blocks, rows, K_BLOCK // 16)

    def validate(self, parts: Parts, shape: Shape) -> None:
        data, metadata = parts
        refuse(
            "metadata", metadata, lambda chunk: (_indices(chunk).diff() <= 0).flatten(-2).any(-1), "which is not 2:4"
        )
        check_finite("data", data)

    def pack(self, weight: Tensor) -> Parts:
        values, nibbles = self.shapes(weight.shape, weight)
        data = torch.empty(values, dtype=weight.dtype, device=weight.device)
        metadata = data.new_empty(nibbles, dtype=torch.int16)
        table = torch.tensor(_KEPT, device=weight.device)
        for (rows,) in () if weight.is_meta or not data.numel() else chunks(weight.shape):
            fours = pad(dense_rows(weight, rows), (0, -weight.shape[1] % K_BLOCK)).contiguous().unflatten(1, (-1, 4))
            used = (fours != 0).int()
            if crowded := first_true(used.sum(-1) > 2):
                row, column, count = rows.start + crowded[0], 4 * crowded[1], int(used[*crowded].sum())
                raise ValueError(
                    f"weight is not 2:4: weight[{row}, {column}:{column + 4}] has {count} non-zeros,"
                    " and sparsify prunes nothing"
                )
            indices = table[used[..., 0] | used[..., 1] << 1 | used[..., 2] << 2 | used[..., 3] << 3]
            data[rows] = fours.gather(-1, indices).flatten(1)
            a, b, c, d = indices.to(torch.uint8).view(len(indices), -1, 4).unbind(-1)
            metadata[:, rows] = (a | b << 2 | c << 4 | d << 6).view(torch.int16).unflatten(1, (-1, 8)).transpose(0, 1)
        return data, metadata

    def unpack(self, parts: Parts, shape: Shape, dtype: torch.dtype) -> Tensor:
        data, metadata = parts
        dense = data.new_empty(shape, dtype=dtype)
        for (rows,) in () if data.is_meta or not data.numel() else chunks(shape):
            indices = _indices(metadata[:, rows].transpose(0, 1)).flatten(1, -2).long()
            fours = data.new_zeros(*indices.shape[:2], 4).scatter_(-1, indices, data[rows].unflatten(1, (-1, 2)))
            dense[rows] = fours.flatten(1)[:, : shape[1]]
        return dense

    def narrow(self, parts: Sequence[View], axis: int, start: int, length: int) -> tuple[View, ...]:
        data, metadata = parts
        return data.narrow(0, start, length), metadata.narrow(1, start, length)


TWO_FOUR = TwoFour("2:4", (Part("data"), Part("metadata", torch.int16)), operand_b.TwoFour())

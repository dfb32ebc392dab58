"""Block sparsity: those of a weight's tiles that hold a non-zero, padded with zeros at the edges.

data: [tiles * TILE_ROWS, TILE_COLUMNS], by row and then by column. A run of rows with no tile gets one of zeros.
runs: int32 [runs, 4] of (first row, first tile, number of tiles, 0), the longest first, which balances the SMs' work.
depths: int32 [tiles], each tile's first column / TILE_COLUMNS.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.formats.chunks import check_finite, chunks, dense_rows, refuse
from warploom.formats.format import Part, Parts, Shape, WeightFormat
from warploom.gemm.policies import operand_b
from warploom.gemm.policies.operand_b import SPARSE_TILE
from warploom.runtime.integers import ceil_div

TILE_ROWS, TILE_COLUMNS = SPARSE_TILE


def _grid(shape: Shape) -> tuple[int, int]:
    return ceil_div(shape[0], TILE_ROWS), max(1, ceil_div(shape[1], TILE_COLUMNS))


def _runs(counts: Tensor) -> Tensor:
    first_rows = torch.arange(len(counts), device=counts.device) * TILE_ROWS
    runs = torch.stack([first_rows, counts.cumsum(0) - counts, counts, torch.zeros_like(counts)], 1)
    return runs[counts.argsort(descending=True, stable=True)].int()


def _counts(runs: Tensor) -> Tensor:
    """The number of tiles in each run, by row."""
    return runs[runs[:, 0].argsort(), 2].long()


def _tiles(weight: Tensor, rows: slice) -> Tensor:
    """[down, across, TILE_ROWS, TILE_COLUMNS]"""
    strip = dense_rows(weight, rows)
    down, across = _grid(strip.shape)
    strip = pad(strip, (0, across * TILE_COLUMNS - strip.shape[1], 0, down * TILE_ROWS - strip.shape[0]))
    return strip.reshape(down, TILE_ROWS, across, TILE_COLUMNS).transpose(1, 2)


class BlockSparse(WeightFormat):
    def shapes(self, shape: Shape, values: Tensor) -> Sequence[Shape]:
        tiles = values.numel() // (TILE_ROWS * TILE_COLUMNS)
        return (tiles * TILE_ROWS, TILE_COLUMNS), (ceil_div(shape[0], TILE_ROWS), 4), (tiles,)

    def validate(self, parts: Parts, shape: Shape) -> None:
        data, runs, depths = parts
        counts, across = _counts(runs), _grid(shape)[1]
        if (counts < 1).any() or counts.sum() != len(depths) or not torch.equal(runs, _runs(counts)):
            raise ValueError(f"runs does not share out the {len(depths)} tiles among the weight's rows")
        refuse("depths", depths, lambda depth: (depth < 0) | (depth >= across), f"but must be from 0 to {across - 1}")
        order = torch.repeat_interleave(counts) * across + depths
        refuse("depths", depths, lambda _: order.diff(prepend=order[:1] - 1) <= 0, "which is out of order")
        check_finite("data", data)

    def pack(self, weight: Tensor) -> Parts:
        """In two passes, so that the tiles are never held twice. A meta weight is taken to fill every tile."""
        strips = [] if weight.is_meta else [rows for (rows,) in chunks(weight.shape, TILE_ROWS)]
        downs = [slice(rows.start // TILE_ROWS, ceil_div(rows.stop, TILE_ROWS)) for rows in strips]
        kept = torch.ones(_grid(weight.shape), dtype=torch.bool, device="cpu")
        for rows, down in zip(strips, downs, strict=True):
            kept[down] = (_tiles(weight, rows) != 0).any((2, 3))
        kept[:, 0] |= ~kept.any(1)
        depths = kept.nonzero()[:, 1].int()
        data = torch.empty(len(depths), *SPARSE_TILE, dtype=weight.dtype, device=weight.device)
        targets = data.split([int(kept[down].sum()) for down in downs]) if downs else ()
        for rows, down, target in zip(strips, downs, targets, strict=True):
            target.copy_(_tiles(weight, rows)[kept[down].to(weight.device)])
        return data.flatten(0, 1), _runs(kept.sum(1)).to(weight.device), depths.to(weight.device)

    def unpack(self, parts: Parts, shape: Shape, dtype: torch.dtype) -> Tensor:
        (data, runs, depths), (down, across) = parts, _grid(shape)
        dense = data.new_zeros(down, TILE_ROWS, across, TILE_COLUMNS)
        if not data.is_meta and down:
            owners = torch.repeat_interleave(_counts(runs), output_size=len(depths))
            dense[owners, :, depths] = data.view(-1, *SPARSE_TILE)
        return dense.view(down * TILE_ROWS, across * TILE_COLUMNS)[: shape[0], : shape[1]].to(dtype).contiguous()


_PARTS = Part("data"), Part("runs", torch.int32), Part("depths", torch.int32)
BLOCK_SPARSE = BlockSparse("blocks", _PARTS, operand_b.BlockSparse())

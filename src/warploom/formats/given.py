"""A caller's four-bit values, scales, zero points and groups, checked."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from warploom.formats.chunks import refuse
from warploom.formats.format import ROWS
from warploom.formats.four_bit import GROUPS, FourBit, Mxfp4, Rows, check_nibbles
from warploom.formats.nibbles import IN_A_WORD, split_words
from warploom.formats.repack import Source, runs
from warploom.runtime.checks import MAX_EXTENT, check_extent, check_shape, check_tensor, whole
from warploom.runtime.integers import ceil_div
from warploom.torch_private.tracing import readable

DATA_DTYPES = torch.uint8, torch.int32
_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
WHOLE_ROW = -1  # as GPTQ and AWQ write it


def group_size(format: FourBit, group: Any) -> int:
    """From a caller's `group`, for a scheme's usual format."""
    size = format.group if group is None else whole("group", group)
    if isinstance(format, Mxfp4) and size != format.group:
        raise ValueError(f"group is {group}, but must be {format.group} for {format.scheme}")
    if size != WHOLE_ROW and (size <= 0 or size % min(GROUPS)):
        raise ValueError(f"group is {group}, but must be a multiple of {min(GROUPS)}, or {WHOLE_ROW} for a whole row")
    return MAX_EXTENT if size == WHOLE_ROW else min(size, MAX_EXTENT)


def given(format: FourBit, data: Tensor, scales: Any, group: Any, zeros: Any, g_idx: Any) -> Source:
    """As wl.QuantizedWeight takes them. Only data has been checked, and only its dtype and axes."""
    in_words, (*rows, columns) = data.dtype is torch.int32, data.shape
    shape = *rows, columns * IN_A_WORD if in_words else columns
    check_extent("data", shape[-1], "columns")
    if isinstance(format, Mxfp4):
        check_tensor("scales", scales, (torch.uint8, torch.float8_e8m0fnu), data.device, "data")
        scales = scales.view(torch.uint8)
    elif group is None:
        raise TypeError(f"{format.scheme} needs group, the columns that share a scale, or {WHOLE_ROW} for a whole row")
    else:
        check_tensor("scales", scales, format.parts[1].dtypes, data.device, "data")
    size, scales = group_size(format, group), scales.detach()
    count = ceil_div(shape[-1], size)
    if g_idx is None or scales.dim() != data.dim():
        meaning = "row" if size == MAX_EXTENT else f"{size} values of a row"
        check_shape("scales", scales, (*rows, count), f"one for each {meaning} of data")
    else:
        check_shape("scales", scales, (*rows, count := scales.shape[-1]), "a row for each of data's")
    if zeros is not None:
        if not format.zeros:
            raise TypeError(f"zeros were given, but {format.scheme} has no zero points")
        check_tensor("zeros", zeros, _INTEGERS, data.device, "data")
        check_shape("zeros", zeros, scales.shape, "that of scales")
    groups = runs(shape, size, shuffled=g_idx is not None)
    if g_idx is not None:
        check_tensor("g_idx", g_idx, _INTEGERS, data.device if getattr(g_idx, "is_meta", False) else None, "data")
        if g_idx.shape != shape[-1:]:
            check_shape("g_idx", g_idx, (*shape[:ROWS], shape[-1]), "the group of each of data's columns")
        if not g_idx.is_meta:
            g_idx = g_idx.cpu().long()
            refuse("g_idx", g_idx, lambda chunk: (chunk < 0) | (chunk >= count), f"but scales has {count} groups")
            groups = np.broadcast_to(g_idx.numpy(), groups.shape)
    if readable(data):
        format.check_groups(scales, zeros)
        if not in_words:
            check_nibbles("data", data)

    def read(*index: Any) -> Rows:
        values = split_words(data[index]) if in_words else data[index]
        return Rows(values, scales[index], None if zeros is None else zeros[index].to(torch.uint8))

    return Source(format.scheme, shape, groups, read, data.device, scales.dtype, zeros is not None, size)

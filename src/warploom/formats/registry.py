"""Every weight format."""

from typing import Any

from warploom.formats.block_sparse import BLOCK_SPARSE
from warploom.formats.blockwise import FP8_BLOCKWISE
from warploom.formats.four_bit import FOUR_BIT
from warploom.formats.quantized import QuantizedFormat
from warploom.formats.rowwise import FP8, W8A8, W8A16, W8A16_FP8
from warploom.formats.schemes import SCHEMES
from warploom.formats.two_four import TWO_FOUR
from warploom.runtime.checks import choice

FORMATS = {each.name: each for each in (W8A16, W8A8, FP8, FP8_BLOCKWISE, W8A16_FP8, *FOUR_BIT, TWO_FOUR, BLOCK_SPARSE)}
QUANTIZED = [each for each in FORMATS.values() if isinstance(each, QuantizedFormat)]


def quantized_format(scheme: Any, block: Any = None) -> QuantizedFormat:
    """The one that a caller's arguments name, or the usual one of those."""
    choice("scheme", scheme, SCHEMES)
    given = tuple(block) if isinstance(block, list) else block
    formats = [each for each in QUANTIZED if each.scheme == scheme]
    for each in formats:
        if (given is None or isinstance(given, tuple)) and given == each.block:
            return each
    blocks = dict.fromkeys(str(each.block) for each in formats)
    raise ValueError(f"block is {block!r}, but must be {' or '.join(blocks)} for {scheme}")

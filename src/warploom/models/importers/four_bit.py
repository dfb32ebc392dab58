"""What the INT4 layouts share. Their int32 words hold eight values each, from the lowest nibble."""

from dataclasses import dataclass

import torch
from torch import Tensor

from warploom.formats.api import QuantizedWeight, unwrap
from warploom.formats.chunks import refuse
from warploom.formats.four_bit import GROUPS, SYMMETRIC_ZERO
from warploom.formats.given import WHOLE_ROW
from warploom.formats.nibbles import IN_A_WORD, split_words
from warploom.formats.packed import PackedWeight
from warploom.models.importers.layout import Layout, Settings, given
from warploom.runtime.integers import ceil_div

WORDS, SCALES = [torch.int32], [torch.float16, torch.bfloat16, torch.float32]
INDICES = [torch.int32, torch.int64]


def words(values: int) -> int:
    return ceil_div(values, IN_A_WORD)


def group_size(settings: Settings, *keys: str) -> int:
    group = given(settings, *keys)
    if type(group) is not int or (group != WHOLE_ROW and (group <= 0 or group % min(GROUPS))):
        raise ValueError(f"its {keys[0]} is {group!r}, but must be a multiple of {min(GROUPS)}, or -1 for a whole row")
    return group


@dataclass(frozen=True)
class Int4(Layout):
    group: int
    symmetric: bool

    scheme = "w4a16"

    @property
    def k_block(self) -> int:  # type: ignore[override]
        return 128 if self.group % 128 == 0 else 64

    def groups(self, columns: int) -> int:
        return 1 if self.group == WHOLE_ROW else ceil_div(columns, self.group)

    def check_symmetric(self, name: str, zeros: Tensor) -> None:
        """This is also what tells a file from one that stores its zero points in another way."""
        why = f"but the configuration says symmetric, which makes it {SYMMETRIC_ZERO}"
        refuse(f"the zero point in {name} at ", zeros, lambda chunk: chunk != SYMMETRIC_ZERO, why)

    def check_order(self, name: str, g_idx: Tensor, shuffled: bool) -> None:
        last = self.groups(len(g_idx)) - 1
        refuse(name, g_idx, lambda index: (index < 0) | (index > last), f"but must be from 0 to {last}")
        if last and not shuffled:
            plain = torch.arange(len(g_idx), device=g_idx.device) // self.group
            refuse(name, g_idx, lambda index: index != plain, "but the configuration has no activation order")

    def packed(
        self, data: Tensor, scales: Tensor, zeros: Tensor | None, g_idx: Tensor | None, columns: int
    ) -> PackedWeight:
        """As `wl.QuantizedWeight` takes them, but that a row's last word may not be full."""
        if data.dtype in WORDS and columns % IN_A_WORD:
            data = split_words(data)[..., :columns]
        return unwrap(QuantizedWeight(data, scales, self.scheme, group=self.group, zeros=zeros, g_idx=g_idx))

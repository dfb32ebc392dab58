"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it."""

import re
from dataclasses import dataclass

from torch import Tensor

from warploom.formats.format import Shape
from warploom.formats.four_bit import SYMMETRIC_ZERO
from warploom.formats.nibbles import split_words
from warploom.formats.packed import PackedWeight
from warploom.models.importers.four_bit import INDICES, SCALES, WORDS, Int4, group_size, words
from warploom.models.importers.layout import Role, Rule, Settings, Tensors, everything, excluding, flag, names, one_of

# What each version takes from a whole word of zero points, so that in the first a 0 borrows from its neighbour.
_TAKEN = {"gptq": 0x11111111, "gptq_v2": 0}
_UNQUANTIZED_BITS = 16


@dataclass(frozen=True)
class Gptq(Int4):
    ordered: bool
    version: str

    def roles(self, shape: Shape) -> dict[str, Role]:
        rows, columns = shape[-2:]
        return {
            "qweight": Role(WORDS, [(words(columns), rows)]),
            "scales": Role(SCALES, [(self.groups(columns), rows)]),
            "qzeros": Role(WORDS, [(self.groups(columns), words(rows))]),
            "g_idx": Role(INDICES, [(columns,)], required=self.ordered and self.groups(columns) > 1),
        }

    def _zeros(self, tensors: Tensors, rows: int) -> Tensor:
        return split_words(tensors["qzeros"] + _TAKEN[self.version])[:, :rows]

    def check(self, tensors: Tensors, shape: Shape) -> None:
        # Symmetric files, such as Qwen3.5's, may claim the first version and yet store the 8 itself.
        if self.symmetric and (split_words(tensors["qzeros"])[:, : shape[0]] != SYMMETRIC_ZERO).any():
            self.check_symmetric(f"qzeros (read as {self.version})", self._zeros(tensors, shape[0]))
        if "g_idx" in tensors:
            self.check_order("g_idx", tensors["g_idx"], self.ordered)

    def pack(self, tensors: Tensors, shape: Shape) -> PackedWeight:
        zeros = None if self.symmetric else self._zeros(tensors, shape[0]).T
        g_idx = tensors.get("g_idx") if self.ordered else None
        return self.packed(tensors["qweight"].T, tensors["scales"].T, zeros, g_idx, shape[1])


def _layout(settings: Settings) -> Gptq:
    one_of(settings, "bits", among=[4])
    one_of(settings, "pack_dtype", among=["int32"], default="int32")
    one_of(settings, "is_marlin_format", among=[False], default=False)
    one_of(settings, "rotation", among=[None])
    version = one_of(settings, "checkpoint_format", "format", among=_TAKEN, default="gptq")
    return Gptq(
        group_size(settings, "group_size"), flag(settings, "sym", True), flag(settings, "desc_act", False), version
    )


def rules(settings: Settings) -> list[Rule]:
    found = [excluding(names(settings, "modules_to_not_convert") + ["lm_head"] * (settings.get("lm_head") is False))]
    for key, changes in (settings.get("dynamic") or {}).items():
        left = key.startswith("-:") or changes.get("bits") == _UNQUANTIZED_BITS
        found.append(Rule(re.compile(re.sub(r"^[+-]:", "", key)), None if left else _layout({**settings, **changes})))
    return [*found, everything(_layout(settings))]

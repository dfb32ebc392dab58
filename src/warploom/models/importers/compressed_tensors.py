"""compressed-tensors, as llm-compressor writes it: groups of modules, each with its own format."""

import re
from dataclasses import dataclass

import torch

from warploom.formats.format import Shape
from warploom.formats.given import WHOLE_ROW
from warploom.formats.nibbles import split_words
from warploom.formats.packed import PackedWeight
from warploom.models.importers.eight_bit import BLOCK, BLOCK_SHAPE, ROW, TENSOR, EightBit
from warploom.models.importers.four_bit import INDICES, SCALES, WORDS, Int4, group_size, words
from warploom.models.importers.layout import Layout, Role, Rule, Settings, Tensors, flag, given, names, one_of
from warploom.models.importers.mxfp4 import GROUP, Mxfp4
from warploom.runtime.integers import ceil_div

_PACKED, _EMBEDDING = "pack-quantized", r".*\bembed_tokens$"
_CLASSES = {"Linear": f"(?!{_EMBEDDING})", "Embedding": _EMBEDDING}
_SHAPE = {"weight_shape": Role(INDICES, [(2,)], required=False)}


def _check_shape(tensors: Tensors, shape: Shape) -> None:
    if "weight_shape" in tensors and (stored := tensors["weight_shape"].tolist()) != list(shape):
        raise ValueError(f"weight_shape is {stored}, but the configuration's is {list(shape)}")


@dataclass(frozen=True)
class PackedInt4(Int4):
    """Values and zero points are signed, and stored plus 8. The zero points are packed down the rows."""

    ordered: bool

    def roles(self, shape: Shape) -> dict[str, Role]:
        *experts, rows, columns = shape
        groups = self.groups(columns)
        return {
            "weight_packed": Role(WORDS, [(*experts, rows, words(columns))]),
            "weight_scale": Role(SCALES, [(*experts, rows, groups)]),
            "weight_zero_point": Role(WORDS, [(*experts, words(rows), groups)], required=not self.symmetric),
            "weight_g_idx": Role(INDICES, [(columns,)], required=self.ordered),
        } | _SHAPE

    def _zeros(self, tensors: Tensors, shape: Shape) -> torch.Tensor:
        return split_words(tensors["weight_zero_point"].mT).mT[..., : shape[-2], :]

    def check(self, tensors: Tensors, shape: Shape) -> None:
        _check_shape(tensors, shape)
        if self.symmetric and "weight_zero_point" in tensors:
            self.check_symmetric("weight_zero_point", self._zeros(tensors, shape))
        if "weight_g_idx" in tensors:
            self.check_order("weight_g_idx", tensors["weight_g_idx"], self.ordered)

    def pack(self, tensors: Tensors, shape: Shape) -> PackedWeight:
        zeros = None if self.symmetric else self._zeros(tensors, shape)
        g_idx = tensors["weight_g_idx"] if self.ordered else None
        return self.packed(tensors["weight_packed"], tensors["weight_scale"], zeros, g_idx, shape[-1])


class PackedInt8(EightBit):
    """Four to a word, each plus 128."""

    def roles(self, shape: Shape) -> dict[str, Role]:
        _, *others = super().roles(shape).items()
        return {"weight_packed": Role(WORDS, [(*shape[:-1], ceil_div(shape[-1], 4))]), **dict(others), **_SHAPE}

    def check(self, tensors: Tensors, shape: Shape) -> None:
        _check_shape(tensors, shape)
        super().check(tensors, shape)

    def pack(self, tensors: Tensors, shape: Shape) -> PackedWeight:
        values = tensors["weight_packed"].view(torch.int8)[..., : shape[-1]] ^ -128
        return super().pack({**tensors, "weight": values}, shape)


class PackedMxfp4(Mxfp4):
    def roles(self, shape: Shape) -> dict[str, Role]:
        scales = super().roles(shape)["weight_scales"]
        values = Role([torch.uint8], [(*shape[:-1], ceil_div(shape[-1], GROUP) * GROUP // 2)])
        return {"weight_packed": values, "weight_scale": scales}


def _four_bit(kind: str, weights: Settings, stored: Settings) -> Layout:
    if kind == "float":
        one_of(stored, "format", among=["mxfp4-pack-quantized"])
        one_of(weights, "group_size", among=[GROUP])
        return PackedMxfp4()
    one_of(stored, "format", among=[_PACKED])
    by_row = one_of(weights, "strategy", among=["group", ROW]) == ROW
    order = one_of(weights, "actorder", among=["group", "dynamic", True, "weight", "static", False, None])
    group = WHOLE_ROW if by_row else group_size(weights, "group_size")
    return PackedInt4(group, flag(weights, "symmetric", True), order in ("group", "dynamic", True))


def _layout(group: Settings, settings: Settings) -> Layout:
    weights, inputs = group["weights"], group.get("input_activations") or {}
    stored = group if given(group, "format") else settings
    kind = one_of(weights, "type", among=["int", "float"], default="int")
    static = bool(inputs) and not given(inputs, "dynamic")
    if one_of(weights, "num_bits", among=[4, 8], default=8) == 4:
        if static:
            raise ValueError("it has static activations with 4-bit weights")
        return _four_bit(kind, weights, stored)
    one_of(weights, "symmetric", among=[True], default=True)
    strategy = one_of(weights, "strategy", among=[TENSOR, ROW, BLOCK] if kind == "float" else [TENSOR, ROW])
    if strategy == BLOCK and given(weights, "block_structure") != "128x128":
        one_of(weights, "block_structure", among=[BLOCK_SHAPE])
    formats = [f"{kind}-quantized", "naive-quantized", *[_PACKED] * (kind == "int")]
    layout = PackedInt8 if one_of(stored, "format", among=formats) == _PACKED else EightBit
    # Blocks have no weight-only kernel. Otherwise activations are quantised only to the weights' own type.
    both = strategy == BLOCK or (given(inputs, "type"), given(inputs, "num_bits")) == (kind, 8)
    scheme, dtype = ("w8a8", torch.int8) if kind == "int" else ("fp8", torch.float8_e4m3fn)
    return layout(scheme if both else "w8a16", dtype, [strategy], static)


def _pattern(target: str) -> re.Pattern[str]:
    return re.compile(target[3:] if target.startswith("re:") else _CLASSES.get(target, re.escape(target) + "$"))


def rules(settings: Settings) -> list[Rule]:
    """A module's own name comes before a regular expression, and that before its class."""
    one_of(settings.get("sparsity_config") or {}, "format", among=["dense"], default="dense")
    if (settings.get("transform_config") or {}).get("config_groups"):
        raise ValueError("it has a transform_config, whose rotations are not implemented")
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    layouts = {target: _layout(group, settings) for group in groups for target in names(group, "targets")}
    targets = sorted(layouts, key=lambda target: (target in _CLASSES, target.startswith("re:"), target))
    ignored = [Rule(_pattern(name), None) for name in names(settings, "ignore")]
    return ignored + [Rule(_pattern(target), layouts[target]) for target in targets]

"""Sorts the arithmetic after a convolution into the operator's arguments, in the order in which it applies them."""

from typing import Any

from torch.fx import Node

from warploom.compiler.fusion.epilogue import EpilogueParser, float_operand
from warploom.compiler.fusion.nodes import (
    CAST,
    FLOATS,
    RESHAPES,
    aten,
    is_number,
    is_tensor,
    name_of,
    pairs,
    same,
    same_shape,
    stored_in,
    value,
)
from warploom.compiler.fusion.norms import base_of
from warploom.compiler.fusion.terms import Term
from warploom.gemm.tracer import Untranslatable
from warploom.ops.conv.reference import BatchNorm

_SAME_VALUES = (*RESHAPES, CAST, aten.unsqueeze.default, aten.clone.default, aten.alias.default)


def source(node: Any) -> Any:
    """A vector as it was before any reshape, cast or product with 1. The kernel reads every float dtype."""
    while isinstance(node, Node):
        earlier = [a for a, b in pairs(node, "mul") if is_number(b) and b == 1]
        earlier += node.args[:1] if node.target in _SAME_VALUES else ()
        if not (earlier and is_tensor(earlier[0]) and value(earlier[0]).dtype in FLOATS):
            break
        if value(node).element_size() < value(earlier[0]).element_size() and not stored_in(node):
            break  # the wider value may be inside another call
        node = earlier[0]
    return node


class ChannelEpilogue(EpilogueParser):
    def __init__(self, result: Term, filters: Any) -> None:
        super().__init__(result)
        self.filters = filters

    def arguments(self, h: Term, bias: Node | None) -> dict[str, Any]:
        """Those that take the convolution `h`, which has this bias, to the result."""
        found: dict[str, Any] = {"bias": source(bias)}
        if not bias and not self._frozen_norm(h):
            h, found["scale"] = self._with_vector(h, "mul")
            h, found["bias"] = self._with_vector(h, "add")
        h, norm = self._batch_norm(h) or self._frozen_norm(h) or (h, None)
        user, other = self._step(h, "add")
        if user and float_operand(other):
            h, found["residual"] = user, float_operand(other)
        h, found["activation"] = self._activated(h)
        if h is not self.result:
            raise Untranslatable("more than the kernel does")
        return found | {"batch_norm": norm}

    def _with_vector(self, h: Term, name: str) -> tuple[Term, Any]:
        """The next step and its vector, if it is this operation with one value for each filter. Otherwise h."""
        user, other = self._step(h, name)
        operand = float_operand(other)
        if not (user and operand) or (name == "sub" and user.args[0] is not h):
            return h, None
        shape = value(operand).shape
        fits = same_shape(shape, (self.filters, 1, 1)) or same_shape(shape, (1, self.filters, 1, 1))
        return (user, source(operand)) if fits else (h, None)

    def _vector(self, item: Any) -> Any:
        node = source(item)
        fits = is_tensor(node) and value(node).dtype in FLOATS and same(value(node).numel(), self.filters)
        return node if fits else None

    def _spread(self, factor: Any) -> dict[str, Any] | None:
        """If the factor is 1 / sqrt(var + eps)."""
        for var, eps in pairs(source(base_of(source(factor), -0.5)), "add"):
            if self._vector(var) and is_number(eps) and eps >= 0:
                return {"var": self._vector(var), "eps": float(eps)}
        return None

    def _batch_norm(self, h: Term) -> tuple[Term, BatchNorm] | None:
        """(h - mean) / sqrt(var + eps) * gain + shift, as PyTorch decomposes it."""
        h, mean = self._with_vector(h, "sub")
        h, factor = self._with_vector(h, "mul")
        if not (mean and (spread := self._spread(factor))):
            return None
        h, gain = self._with_vector(h, "mul")
        h, shift = self._with_vector(h, "add")
        return h, BatchNorm(mean, weight=gain, bias=shift, **spread)

    def _frozen_norm(self, h: Term) -> tuple[Term, BatchNorm] | None:
        """h * scale + (shift - mean * scale), where scale is gain / sqrt(var + eps), as detectors write it."""
        h, scale = self._with_vector(h, "mul")
        h, offset = self._with_vector(h, "add")
        if not (scale and offset) or name_of(offset) != "sub" or offset.kwargs:
            return None
        shift, product = offset.args
        means = [mean for mean, other in pairs(source(product), "mul") if source(other) is scale]
        for gain, factor in pairs(scale, "mul") if means else ():
            mean, weight, bias = map(self._vector, (means[0], gain, shift))
            if mean and weight and bias and (spread := self._spread(factor)):
                return h, BatchNorm(mean, weight=weight, bias=bias, **spread)
        return None

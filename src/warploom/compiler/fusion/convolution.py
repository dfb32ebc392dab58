"""Replaces a graph's convolutions, each with the bias, batch norm, residual and activation that follow it."""

from typing import Any

from torch.fx import Graph, Node

from warploom.compiler.fusion import nodes
from warploom.compiler.fusion.epilogue import EpilogueParser, float_operand
from warploom.compiler.fusion.layouts import CONV, keep_channels_last
from warploom.compiler.fusion.matcher import Matcher
from warploom.compiler.fusion.nodes import FLOATS, argument, aten, input_index, is_number, is_tensor, pairs, same, value
from warploom.compiler.fusion.norms import base_of
from warploom.compiler.fusion.outcome import Outcome, convolution_fallback_reason
from warploom.compiler.fusion.terms import Term
from warploom.gemm.tracer import Untranslatable
from warploom.ops.conv.api import ConvCall
from warploom.ops.conv.reference import BatchNorm

_SAME_VALUES = (*nodes.RESHAPES, nodes.CAST, aten.unsqueeze.default, aten.clone.default, aten.alias.default)


def rewrite_convolutions(graph: Graph) -> list[Outcome]:
    """Say what became of each two-dimensional convolution, those that were warploom's already too."""
    graph.eliminate_dead_code()
    order = {node: index for index, node in enumerate(graph.nodes)}
    taken: set[Node] = set()
    found, outcomes = [], []
    # Backwards, so that where two meet in a sum, the later takes the earlier as its residual.
    for node in reversed(order):
        if node.target is not aten.convolution.default or value(node).dim() != 4:
            continue
        if reason := _fallback_reason(node):
            outcomes.append(Outcome("conv2d", _weight_index(argument(node, 1)), reason=reason))
        elif fused := Matcher([node], [], order, taken).longest(_fuse):
            found.append(fused)
    for end, call in [(end, _emit(end, call)) for end, call in found]:
        end.replace_all_uses_with(call)
    if calls := list(graph.find_nodes(op="call_function", target=CONV)):
        outcomes += [outcome for node in calls for outcome in _describe(node)]
        graph.eliminate_dead_code()
        keep_channels_last(graph)
    return outcomes


def _fallback_reason(node: Node) -> str | None:
    x, weight, _, stride, padding, dilation, transposed, _, groups = nodes.named_arguments(node).values()
    if any(type(number) is not int for number in (*stride, *padding, *dilation, groups)):
        return "its stride, padding, dilation or groups are dynamic"
    if any(same(size, 0) for size in (*value(x).shape, *value(node).shape)):
        return "it is empty"
    return convolution_fallback_reason(value(weight), groups, transposed)


def _padded(x: Node, padding: list[int]) -> tuple[Any, list[int]]:
    """The image before any F.pad with zeros, as for padding="same", and its top, left, bottom and right padding."""
    sides = [padding[0], padding[-1]] * 2
    if x.target is aten.constant_pad_nd.default and argument(x, 2, "value", 0) == 0:
        pads = argument(x, 1)
        if len(pads) == 4 and all(type(pad) is int and pad >= 0 for pad in pads):
            left, right, top, bottom = pads
            return argument(x, 0), [a + b for a, b in zip(sides, (top, left, bottom, right), strict=True)]
    return x, sides


def _fuse(matcher: Matcher, end: Node) -> tuple[Node, ConvCall]:
    """A node, and the call that gives its value."""
    if value(end).dtype is not matcher.dtype:
        raise Untranslatable("a result of another dtype")
    (root,) = matcher.roots
    x, weight, bias, stride, padding, dilation, *_ = nodes.named_arguments(root).values()
    x, sides = _padded(x, padding)
    call = ConvCall(x, weight, bias=_source(bias), channels_last=True)
    call.stride, call.padding, call.dilation = (stride[0], stride[-1]), tuple(sides), (dilation[0], dilation[-1])
    _ChannelEpilogue(matcher.terms[end], value(root).shape[1]).fill(call, matcher.terms[root])
    return end, call


def _emit(end: Node, call: ConvCall) -> Node:
    build = nodes.Builder(end)
    call = call.with_tensors((call.x, call.weight, call.residual, *map(build.vector, call.vectors())))
    node = build.call(CONV, *call.flatten())
    node.meta["val"] = value(end)  # eager's strides, until the layouts are chosen
    return node


def _has_elements(node: Any, count: Any) -> bool:
    return is_tensor(node) and same(value(node).numel(), count)


def _weight_index(weight: Node) -> int | None:
    """Also of a weight that is standardised or masked on every call."""
    count = value(weight).numel()
    found = nodes.reachable(weight, lambda node: (n for n in node.all_input_nodes if _has_elements(n, count)))
    return next((index for index in map(input_index, found) if index is not None), None)


def _describe(node: Node) -> list[Outcome]:
    """The call's own outcome, and its batch norm's."""
    call = ConvCall.from_node(node)
    weight, activation, norm = call.weight, call.activation, call.batch_norm
    quantized = not value(weight).is_floating_point()
    if not quantized and (reason := convolution_fallback_reason(value(weight), call.groups)):
        return [Outcome("conv2d", _weight_index(weight), reason=reason)]
    present = {
        "int8": quantized,
        "scale": call.scale and not quantized,
        "bias": call.bias,
        "batch norm": norm,
        "residual": call.residual,
        activation: activation,
    }
    outcomes = [Outcome("conv2d", _weight_index(weight), tuple(label for label, there in present.items() if there))]
    if norm:
        outcomes.append(Outcome("batch_norm", input_index(norm.weight or norm.mean), ("inside the convolution",)))
    return outcomes


def _source(node: Any) -> Any:
    """A vector as it was before any reshape, cast or product with 1. The kernel reads every float dtype."""
    while isinstance(node, Node):
        earlier = [a for a, b in pairs(node, "mul") if is_number(b) and b == 1]
        earlier += node.args[:1] if node.target in _SAME_VALUES else ()
        if not (earlier and is_tensor(earlier[0]) and value(earlier[0]).dtype in FLOATS):
            break
        if value(node).element_size() < value(earlier[0]).element_size() and not nodes.stored_in(node):
            break  # the wider value may be inside another call
        node = earlier[0]
    return node


class _ChannelEpilogue(EpilogueParser):
    def __init__(self, result: Term, filters: Any) -> None:
        super().__init__(result)
        self.filters = filters

    def fill(self, call: Any, h: Term) -> None:
        """Give the call the arguments that take its convolution `h` to the result."""
        if not call.bias and not self._frozen_norm(h):
            h, call.scale = self._with_vector(h, "mul")
            h, call.bias = self._with_vector(h, "add")
        h, call.batch_norm = self._batch_norm(h) or self._frozen_norm(h) or (h, None)
        user, other = self._step(h, "add")
        if user and float_operand(other):
            h, call.residual = user, float_operand(other)
        h, call.activation = self._activated(h)
        if h is not self.result:
            raise Untranslatable("more than the kernel does")

    def _with_vector(self, h: Term, name: str) -> tuple[Term, Any]:
        """The next step and its vector, if it is this operation with one value for each filter. Otherwise h."""
        user, other = self._step(h, name)
        operand = float_operand(other)
        if not (user and operand) or (name == "sub" and user.args[0] is not h):
            return h, None
        shape = value(operand).shape
        fits = nodes.same_shape(shape, (self.filters, 1, 1)) or nodes.same_shape(shape, (1, self.filters, 1, 1))
        return (user, _source(operand)) if fits else (h, None)

    def _vector(self, item: Any) -> Any:
        node = _source(item)
        return node if _has_elements(node, self.filters) and value(node).dtype in FLOATS else None

    def _spread(self, factor: Any) -> dict[str, Any] | None:
        """If the factor is 1 / sqrt(var + eps)."""
        for var, eps in pairs(_source(base_of(_source(factor), -0.5)), "add"):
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
        if not (scale and offset) or nodes.name_of(offset) != "sub" or offset.kwargs:
            return None
        shift, product = offset.args
        means = [mean for mean, other in pairs(_source(product), "mul") if _source(other) is scale]
        for gain, factor in pairs(scale, "mul") if means else ():
            mean, weight, bias = map(self._vector, (means[0], gain, shift))
            if mean and weight and bias and (spread := self._spread(factor)):
                return h, BatchNorm(mean, weight=weight, bias=bias, **spread)
        return None

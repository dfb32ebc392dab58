"""Replaces a graph's convolutions, each with the bias, batch norm, residual and activation that follow it."""

from typing import Any, NamedTuple

from torch.fx import Graph, Node

from warploom.compiler.fusion.channels import ChannelEpilogue
from warploom.compiler.fusion.layouts import CONV, keep_channels_last
from warploom.compiler.fusion.matcher import Matcher
from warploom.compiler.fusion.nodes import Builder, argument, aten, input_index, is_tensor, same, value
from warploom.compiler.fusion.outcome import Outcome, convolution_fallback_reason
from warploom.ops.conv.api import ConvCall


class _Fused(NamedTuple):
    root: Node
    end: Node  # the node whose value the call gives
    epilogue: dict[str, Any]  # the operator's arguments, by name


class _ConvMatcher(Matcher[_Fused]):
    def _can_write(self, end: Node) -> bool:
        return value(end).dtype is self.dtype

    def _layer(self, end: Node, members: set[Node]) -> _Fused:
        (root,) = self.roots
        epilogue = ChannelEpilogue(self.terms[end], value(root).shape[1])
        return _Fused(root, end, epilogue.arguments(self.terms[root], argument(root, 2)))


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
        elif fused := _ConvMatcher([node], [], order, taken).longest():
            found.append(fused)
    for end, call in [(fused.end, _emit(fused)) for fused in found]:
        end.replace_all_uses_with(call)
    if calls := list(graph.find_nodes(op="call_function", target=CONV)):
        outcomes += [outcome for node in calls for outcome in _describe(node)]
        graph.eliminate_dead_code()
        keep_channels_last(graph)
    return outcomes


def _fallback_reason(node: Node) -> str | None:
    x, weight, _, stride, padding, dilation, transposed, _, groups = map(lambda i: argument(node, i), range(9))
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


def _emit(fused: _Fused) -> Node:
    build = Builder(fused.end)
    x, weight, _, stride, padding, dilation = (argument(fused.root, index) for index in range(6))
    x, sides = _padded(x, padding)
    call = ConvCall(x, weight, channels_last=True, **fused.epilogue)
    call.stride, call.padding, call.dilation = (stride[0], stride[-1]), tuple(sides), (dilation[0], dilation[-1])

    def flat(vector: Node | None) -> Node | None:
        return build.call(aten.reshape.default, vector, [-1]) if vector and value(vector).dim() != 1 else vector

    call = call.with_tensors((x, weight, call.residual, *map(flat, call.vectors())))
    node = build.call(CONV, *call.flatten())
    node.meta["val"] = value(fused.end)  # eager's strides, until the layouts are chosen
    return node


def _weight_index(weight: Node) -> int | None:
    """Also of a weight that is standardised or masked on every call."""
    found, count = [weight], value(weight).numel()
    for node in found:
        found += [n for n in node.all_input_nodes if is_tensor(n) and same(value(n).numel(), count) and n not in found]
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

"""Finds a traced graph's convolutions, each with the arithmetic after it that the operator can take in.

The compile backend does the like after decomposition, and reads live weights. Here the weights are known, so whatever
follows from them alone is worked out: batch norm, the frozen norms of detectors, standardised weights.
"""

import dataclasses
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from warploom.calibration.trace import module_of
from warploom.compiler.fusion.nodes import argument, aten, fixed, hint, is_tensor, name_of, named_arguments, value
from warploom.ops.conv.api import named_padding

_OTHERS = ("conv1d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "convolution")
_NORMS = ("batch_norm", "_native_batch_norm_legit_no_training")


@dataclasses.dataclass(eq=False)
class Layer:
    """activation(conv(x, weight) * scale + bias + residual), with its weights in fp32."""

    name: str
    root: Node
    end: Node
    window: dict[str, Any]  # ConvCall's stride, padding and dilation
    weight: Tensor
    scale: Tensor
    bias: Tensor
    activation: str | None = None
    sum: Node | None = None  # the node that adds the residual
    side: int = 0  # which of its arguments that is


def shape_of(node: Node) -> tuple[int, ...]:
    return tuple(map(hint, value(node).shape))


def _ones(node: Node) -> list[bool]:
    """The axes of size 1 in every batch. In the first, a small image's may be too, without being broadcast."""
    return [fixed(size) == 1 for size in value(node).shape]


class Finder:
    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.constants: set[Node] = set()
        for node in module.graph.nodes:
            random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if node.op in ("get_attr", "call_function") and not random and self.constants >= {*node.all_input_nodes}:
                self.constants.add(node)
        self.sums: set[Node] = set()

    def convolutions(self) -> dict[str, Layer | str]:
        """By name and in order: each one's layer, or why it has none."""
        names: dict[Node, str] = {}
        graphs = [each.graph for each in self.module.modules() if isinstance(each, GraphModule)]
        for node in (node for graph in graphs for node in graph.nodes):
            if name_of(node) in ("conv2d", *_OTHERS):
                name = module_of(node) or "convolution"
                earlier = sum(other.partition(" (call")[0] == name for other in names.values())
                names[node] = f"{name} (call {earlier + 1})" if earlier else name
        # Backwards, so that where two meet in a sum, the later takes the earlier as its residual.
        found = {name: self._fallback_reason(node) or self._layer(name, node) for node, name in reversed(names.items())}
        return dict(reversed(found.items()))

    def _fallback_reason(self, node: Node) -> str | None:
        if name_of(node) != "conv2d":
            return f"warploom has no operator for {name_of(node)}"
        if node.graph is not self.module.graph:
            return "it is inside torch.autocast, torch.cond or the like"
        if node in self.constants:
            return "its result does not depend on the input"
        given = named_arguments(node)
        if given["groups"] != 1:
            return "grouped or depthwise"
        if not self.constants.issuperset(item for item in node.all_input_nodes if item is not given["input"]):
            return "the weight or window depends on the input"
        if value(node).dim() != 4:
            return "the input has no batch axis"
        return "the weight is empty" if 0 in shape_of(given["weight"]) else None

    def _constant(self, node: Node) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self.module)
        args, kwargs = map_arg((node.args, node.kwargs), self._constant)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _floats(self, item: Any, otherwise: float = 0.0) -> Any:
        item = self._constant(item) if isinstance(item, Node) else item
        return item.float() if isinstance(item, Tensor) else otherwise if item is None else item

    def _layer(self, name: str, root: Node) -> Layer:
        given = named_arguments(root)
        weight, padding = self._floats(given["weight"]), given["padding"]
        stride, dilation = ((given[key][0], given[key][-1]) for key in ("stride", "dilation"))
        named = isinstance(padding, str)
        sides = named_padding(padding, weight, stride, dilation) if named else (padding[0], padding[-1]) * 2
        ones = weight.new_ones(len(weight))
        window = {"stride": stride, "padding": sides, "dilation": dilation}
        layer = Layer(name, root, root, window, weight, ones, ones * self._floats(given["bias"]))
        for step, repeats in (self._fold, True), (self._add_residual, False), (self._activate, False):
            while len(layer.end.users) == 1 and step(layer, user := next(iter(layer.end.users))):
                layer.end = user
                if not repeats:
                    break
        return layer

    def _fold(self, layer: Layer, node: Node) -> bool:
        """Take in a step that is a product or sum with one constant for each filter."""
        name, others = name_of(node), [item for item in node.all_input_nodes if item is not layer.end]
        if not self.constants.issuperset(others):
            return False
        if node.target is operator.getitem:  # the first of a norm's results
            return not node.args[-1]
        if name in _NORMS and not (given := named_arguments(node)).get("training"):
            factor = self._floats(given["weight"], 1.0) * torch.rsqrt(self._floats(given["running_var"]) + given["eps"])
            term = self._floats(given["bias"]) - self._floats(given["running_mean"]) * factor
        elif name in ("mul", "add") and not node.kwargs and len(node.args) == 2 and node.args[0] is not node.args[1]:
            other = self._floats(node.args[node.args[0] is layer.end])
            if isinstance(other, Tensor):
                if other.shape not in ((), (1,), (len(layer.scale), 1, 1), (1, len(layer.scale), 1, 1)):
                    return False
                other = other.flatten().to(layer.scale.device)
            factor, term = (other, 0.0) if name == "mul" else (1.0, other)
        else:
            return False
        layer.scale, layer.bias = layer.scale * factor, layer.bias * factor + term
        return True

    def _add_residual(self, layer: Layer, node: Node) -> bool:
        if node.target is not aten.add.Tensor or node.kwargs or node in self.sums or len(node.all_input_nodes) != 2:
            return False
        if not all(is_tensor(item) and value(item).is_floating_point() for item in node.args):
            return False
        if any(shape_of(item) != shape_of(node) or _ones(item) != _ones(node) for item in node.all_input_nodes):
            return False
        self.sums.add(node)
        layer.sum, layer.side = node, int(node.args[0] is layer.end)
        return True

    def _activate(self, layer: Layer, node: Node) -> bool:
        if name_of(node) in ("relu", "silu", "gelu"):
            layer.activation = "gelu_tanh" if argument(node, 1, "approximate") == "tanh" else name_of(node)
        return layer.activation is not None

"""What a graph computes, as plain data, so that two graphs can be compared and their first difference named.

State dicts hold an outline. It therefore leaves out what differs between two traces of one architecture: weights, float
dtypes, devices, layouts and the sizes of the first batch. A change to its form is a new version of the state dict.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from warploom.calibration.layers import MaxPool
from warploom.calibration.patterns import Layer
from warploom.calibration.trace import ROOT, module_of
from warploom.compiler.fusion.nodes import argument, aten, name_of, named_arguments, value
from warploom.torch_private.dispatcher import HigherOrderOperator, OpOverload
from warploom.torch_private.pytree import tensors_in, tree_leaves

_COPIES = ("to", "_to_copy", "type_as", "clone", "contiguous", "alias", "detach", "detach_", "lift_fresh_copy")
_IDLE = ("momentum", "cudnn_enable", "cudnn_enabled", "device", "layout", "memory_format", "pin_memory")
_SIZE = 1024  # stands for every free size, since traces name their symbols and arrange arithmetic on them differently


class Step(NamedTuple):
    layer: str  # only for messages
    operation: str
    settings: dict[str, str]  # in which <3> is the result of step 3


def outline(module: GraphModule, layers: Mapping[Node, Layer], earlier: Sequence[Step] = ()) -> list[Step]:
    steps = list(earlier)
    names: dict[Node, str] = {}
    inputs = itertools.count()
    for node in module.graph.nodes:
        if node.op not in ("call_module", "get_attr", "output") and not tensors_in(value(node)):
            continue
        if node.op == "placeholder":
            names[node] = f"input {next(inputs)}"
        elif node.op == "get_attr" and isinstance(inner := getattr(module, node.target, None), GraphModule):
            steps = outline(inner, {}, steps)
            names[node] = f"<{len(steps) - 1}>"
        elif node.op == "get_attr":
            names[node] = node.target.removeprefix(f"{ROOT}.")
        elif name_of(node) in _COPIES and _dtype_class(node) == _dtype_class(argument(node, 0)):
            names[node] = _text(argument(node, 0), names)
        else:
            operation, given = _call(module, node, layers.get(node))
            settings = {key: _text(item, names) for key, item in given.items() if _matters(key, item)}
            names[node] = f"<{len(steps)}>"
            steps.append(Step(layers[node].name if node in layers else module_of(node), operation, settings))
    return steps


def _dtype_class(node: Node) -> object:
    return float if value(node).is_floating_point() else value(node).dtype


def _call(module: GraphModule, node: Node, layer: Layer | None) -> tuple[str, dict[str, Any]]:
    """The operation's name, and its arguments by theirs."""
    if layer:
        x, residual = node.args
        return "conv2d", layer.window | {"activation": layer.activation, "input": x, "residual": residual}
    if node.op == "output":
        return "return", {"results": tree_leaves(node.args)}
    target: Any = node.target
    if node.op == "call_module":
        if not isinstance(module.get_submodule(target), MaxPool):
            return "a conversion", {"input": node.args[0]}
        target = aten.max_pool2d.default
    if isinstance(target, HigherOrderOperator):  # torch.autocast's other arguments name a device
        return target.name(), {"operands": [item for item in tree_leaves(node.args) if isinstance(item, Node)]}
    if not isinstance(target, OpOverload):
        return target.__name__, {"arguments": node.args}
    return target.overloadpacket.__name__, named_arguments(node, target)


def _matters(key: str, item: Any) -> bool:
    """None and False are also what an argument that a later PyTorch adds is likely to be."""
    floating = isinstance(item, torch.dtype) and item.is_floating_point
    return not (item is None or item is False or floating or key in _IDLE)


def _text(item: Any, names: dict[Node, str]) -> str:
    if isinstance(item, list | tuple):
        return f"[{', '.join(_text(each, names) for each in item)}]"
    if not isinstance(item, Node):
        return str(item)
    if item in names:
        return names[item]
    if not isinstance(number := value(item), torch.SymInt | torch.SymFloat | torch.SymBool):
        return str(number)
    expression = number.node.expr
    if expression.is_number:
        return str(expression)
    try:
        return f"{expression.subs(dict.fromkeys(expression.free_symbols, _SIZE))} (if free sizes are {_SIZE})"
    except (ArithmeticError, AssertionError):  # as on division by the difference of two sizes
        return "a size"


def difference(theirs: Sequence[Step], ours: Sequence[Step], there: str = "there", here: str = "here") -> str | None:
    """The first one in words, if there is any."""

    def title(step: Step) -> str:
        return f"{step.operation} in {step.layer or 'forward'}"

    def shown(step: Step, key: str) -> str:
        return re.sub(r"<(\d+)>", lambda found: f"from {title(ours[int(found[1])])}", step.settings.get(key, "none"))

    for their, our in itertools.zip_longest(theirs, ours, fillvalue=Step("", "nothing", {})):
        if their.operation != our.operation:
            return f"it runs {title(their)} {there} and {title(our)} {here}"
        keys = [key for key in their.settings | our.settings if their.settings.get(key) != our.settings.get(key)]
        if keys:
            parts = (f"{key} {shown(their, key)} {there} and {shown(our, key)} {here}" for key in keys)
            return f"{title(our)} has {', and '.join(parts)}"
    return None

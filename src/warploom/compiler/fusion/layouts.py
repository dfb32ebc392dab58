"""Makes convolutions write channels-last, and gives eager's strides back to whatever depends on them."""

import functools
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from warploom.compiler.fusion import nodes
from warploom.compiler.fusion.nodes import RESHAPES, Builder, aten, hint, is_alias, name_of, same_shape, value
from warploom.ops.conv.api import ConvCall
from warploom.torch_private.dispatcher import enable_python_dispatcher
from warploom.torch_private.pytree import tensors_in

CONV = ConvCall.overload
_ASK_LAYOUT = ("sym_stride", "sym_storage_offset", "_assert_tensor_metadata")
_UNKNOWN = 1 << 62  # stands for a stride that depends on data


def keep_channels_last(graph: Graph) -> None:
    """Every node starts with eager's value, and ends with the one that follows from the new layouts."""
    depends = functools.cache(lambda n: _depends_on_strides(n) or (is_alias(n) and any(map(depends, n.users))))
    moved: set[Node] = set()
    for node in list(graph.nodes):
        if node.target is not CONV and (moved.isdisjoint(node.all_input_nodes) or name_of(node) == "sym_size"):
            continue
        eager, strict = value(node), [user for user in node.users if depends(user)]
        if node.target is CONV:
            # A result that is only wanted contiguous is better written so than copied.
            direct = len(strict) == len(node.users) and _order(eager) == [0, 1, 2, 3]
            node.args = replace(ConvCall.from_node(node), channels_last=not direct).flatten()
        elif node.target in RESHAPES:
            node.target = aten.reshape.default
        args, kwargs = map_arg((node.args, node.kwargs), value)
        with enable_python_dispatcher():
            node.meta["val"] = node.target(*args, **kwargs)
        if not same_shape(_strides(value(node)), _strides(eager)):
            moved.add(node)
            if strict:
                restored = _laid_out_like(eager, node)
                for user in strict:
                    user.replace_input_with(node, restored)


def _depends_on_strides(node: Node) -> bool:
    """The graph's output does, and so may any operator that we do not know or cannot run again on fake tensors."""
    if node.target is operator.getitem:
        return False
    if getattr(node.target, "namespace", None) not in ("aten", "prims") and node.target is not CONV:
        return True
    if nodes.reads_storage(node) or name_of(node) in _ASK_LAYOUT or node.meta.get("unbacked_bindings"):
        return True
    if "attention" in (name_of(node) or ""):  # PyTorch chose the kernel for eager's strides, and it trusts them
        return True
    return any(value(item) is None for item in node.all_input_nodes)


def _strides(result: Any) -> list[Any]:
    return [stride for tensor in tensors_in(result) for stride in tensor.stride()]


def _order(tensor: Tensor) -> list[int]:
    """The axes, outermost first. One of size 1 shares its stride with the axis outside it."""
    strides = [hint(stride, _UNKNOWN) for stride in tensor.stride()]
    return sorted(range(tensor.dim()), key=lambda axis: (-strides[axis], hint(tensor.size(axis)) == 1))


def _laid_out_like(eager: Tensor, node: Node) -> Node:
    """A copy, which Inductor makes part of the kernel that computes the node if that is its own."""
    build, order = Builder(node.next), _order(eager)
    if order == sorted(order):
        return build.call(aten.clone.default, node, memory_format=torch.contiguous_format)
    inside_out = build.call(aten.permute.default, node, order)
    dense = build.call(aten.clone.default, inside_out, memory_format=torch.contiguous_format)
    return build.call(aten.permute.default, dense, [order.index(axis) for axis in range(len(order))])

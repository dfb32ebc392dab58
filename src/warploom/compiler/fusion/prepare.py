"""Changes to Dynamo's graph, which must be made before it is decomposed."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_free_unbacked_symbols

import warploom.compiler.masks  # noqa: F401  (defines the operators)
from warploom.compiler.fusion.nodes import argument, reachable

SDPA = torch.nn.functional.scaled_dot_product_attention
MASKED = torch.ops.warploom.masked_attention
_READERS = (SDPA, MASKED, torch.ops.warploom.key_ranges)
# Their values are among their argument's.
_SELECTIONS = (operator.getitem, "expand", "unsqueeze", "contiguous", "detach")
_ONES = (torch.ones, torch.ones_like, "new_ones")
_CASTS = ("to", "bool")
_HARMLESS = (*_SELECTIONS, *_CASTS, operator.add, operator.ge, operator.and_, "new_ones", "size", *_READERS)
_ROOTS = (torch.rsqrt, torch.sqrt, torch.pow, operator.pow, "rsqrt", "sqrt", "pow")


def drop_empty_masks(module: GraphModule) -> None:
    """Remove attention masks that provably hide nothing.

    Transformers builds one for an encoder whenever it is compiled, and a mask rules out the fastest attention kernels.
    """
    for node in module.graph.nodes:
        if node.target is SDPA and hides_nothing(node.kwargs.get("attn_mask")):
            node.update_kwarg("attn_mask", None)
    module.recompile()


def hides_nothing(mask: Any) -> bool:
    return _dtype(mask) is torch.bool and _all_ones(mask) and _never_written(mask)


def _dtype(node: Any) -> torch.dtype | None:
    return getattr(node.meta.get("example_value"), "dtype", None) if isinstance(node, Node) else None


def _all_ones(node: Any) -> bool:
    if _dtype(node) is None or "out" in node.kwargs:
        return False
    if node.target in (*_SELECTIONS, *_CASTS):
        return _all_ones(node.args[0])
    if node.target is operator.and_:
        return all(map(_all_ones, node.args))
    if node.target is operator.ge:
        return node.args[1] == 0 and _counts_from_zero(node.args[0])
    return node.target in _ONES


def _counts_from_zero(node: Any) -> bool:
    if _dtype(node) is not torch.int64 or "out" in node.kwargs:
        return False
    if node.target in _SELECTIONS or (node.target is operator.add and node.args[1] == 0):
        return _counts_from_zero(node.args[0])
    return node.target is torch.arange and len(node.args) == 1 and not {"start", "end", "step"} & set(node.kwargs)


def _never_written(mask: Any) -> bool:
    """Dynamo's graph still has in-place operations, which could reach the mask through any view of its sources."""

    def related(node: Node) -> list[Node]:
        inputs = [] if node.target in (*_ONES, torch.arange) else node.all_input_nodes
        return [other for other in (*inputs, *node.users) if _dtype(other) and other.target not in _READERS]

    return all(user.target in _HARMLESS for node in reachable(mask, related) for user in node.users)


def fix_epsilons(module: GraphModule) -> None:
    """Make norms' epsilons constants again. With dynamic=True, Dynamo turns every Python float into a tensor."""
    for node in module.graph.nodes:
        if node.target in _ROOTS and getattr(argument(node, 0), "target", None) in (operator.add, torch.add, "add"):
            for item in argument(node, 0).all_input_nodes:
                number = item.meta.get("example_value")
                if isinstance(number, torch.SymFloat) and not has_free_unbacked_symbols(number):
                    guard_scalar(number)

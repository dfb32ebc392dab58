"""Groups the projections of one input, such as q, k and v, into one call whose result is sliced."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from warploom.compiler.fusion.layer import Layer
from warploom.compiler.fusion.nodes import RESHAPES, fixed, is_alias, reads_storage, same, stored_in, value
from warploom.ops.linear.api import MAX_BLOCKS
from warploom.torch_private.tensors import shares_storage

_ALIGNED_COLUMNS = 8  # keeps every slice and its rows on 16 bytes, as attention kernels and TMA need


def group_siblings(layers: Iterable[Layer]) -> list[list[Layer]]:
    """Every layer, in lists that are one call each."""
    calls: list[list[Layer]] = []
    open_calls: dict[Any, list[Layer]] = {}
    for layer in layers:
        key = _merge_key(layer)
        call = open_calls.get(key, [])
        biases = {value(item.blocks[0].bias).dtype for item in (*call, layer) if key and item.blocks[0].bias}
        if key and 0 < len(call) < MAX_BLOCKS and len(biases) <= 1:
            call.append(layer)
        else:
            calls.append([layer])
            if key:
                open_calls[key] = calls[-1]
    return calls


def _merge_key(layer: Layer) -> Any:
    """What a layer must share with those that it joins, or None if it must stay alone."""
    if len(layer.blocks) != 1 or layer.epilogue_labels():
        return None
    gemm, bias, _ = layer.blocks[0]
    width, result = fixed(gemm.width), value(layer.end)
    if width is None or width % _ALIGNED_COLUMNS:
        return None
    # A computed weight or bias might depend on a sibling's result, and merging the two would make a cycle.
    if not all(map(stored_in, filter(None, (*gemm.parts, bias)))):
        return None
    if not _survives(layer.end, result.new_empty(*result.shape[:-1], 2 * width)[..., :width]):
        return None
    leading = str(value(gemm.x).shape[:-1])
    return gemm.family, leading, result.dtype, same(value(gemm.parts[0]).stride(0), 1)


def _survives(node: Node, sliced: Any) -> bool:
    """Whether a node's users could take a slice of a wider matrix in its place, with no copy and no visible change."""
    for user in node.users:
        if reads_storage(user):
            return False
        if is_alias(user):
            args, kwargs = map_arg((user.args, user.kwargs), lambda item: sliced if item is node else value(item))
            target: Any = torch.reshape if user.target in RESHAPES else user.target
            view = target(*args, **kwargs)
            if (user.target in RESHAPES and not shares_storage(view, sliced)) or not _survives(user, view):
                return False
        elif getattr(user.target, "namespace", None) not in ("aten", "prims", "warploom"):
            return False  # the graph's output, or another library's operator, which would be given a copy
    return True

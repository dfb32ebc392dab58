"""Replaces scaled_dot_product_attention in Dynamo's graph, before PyTorch has chosen a kernel or a decomposition."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_free_unbacked_symbols
from torch.fx.node import map_arg

import warploom.compiler.masks  # noqa: F401  (defines the operators)
from warploom.compiler.fusion.fast_paths import WRITTEN_OUT
from warploom.compiler.fusion.nodes import reachable, same, same_shape
from warploom.compiler.fusion.outcome import Outcome, fallback_reason
from warploom.ops.attention.dense import AttentionCall, attention
from warploom.ops.gradients import wanting_gradients
from warploom.torch_private.tensors import FakeTensor

SDPA = torch.nn.functional.scaled_dot_product_attention
MASKED = torch.ops.warploom.masked_attention
_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"
_ANY_LAYOUT = "transpose", "permute", "reshape", "flatten", "contiguous"
_NEW_AXIS = (slice(None), slice(None), None, slice(None), slice(None))
_MULTIHEAD = torch.nn.functional.multi_head_attention_forward
_READERS = (SDPA, MASKED, torch.ops.warploom.key_ranges)
# Their values are among their argument's.
_SELECTIONS = (operator.getitem, "expand", "unsqueeze", "contiguous", "detach")
_ONES = (torch.ones, torch.ones_like, "new_ones")
_CASTS = ("to", "bool")
_HARMLESS = (*_SELECTIONS, *_CASTS, operator.add, operator.ge, operator.and_, "new_ones", "size", *_READERS)


def attention_fallback_reason(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """Why attention on these should stay with PyTorch."""
    if not q.dim() == k.dim() == v.dim() == 4:
        return "q, k and v are not [batch, heads, length, dim]"
    if not q.dtype == k.dtype == v.dtype:
        return "q, k and v differ in dtype"
    if q.shape[0] != k.shape[0] or k.shape[:3] != v.shape[:3] or q.shape[1] % k.shape[1]:
        return "q, k and v are broadcast against each other"
    if wanting_gradients((q, k, v)):
        return "gradients are enabled, and the kernels have none"
    return fallback_reason("attention", q) or AttentionCall(q, k, v).fallback_reason()


def attend_top_left(q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
    """Causal attention in which the first query sees the first key."""
    queries, keys = q.shape[2], k.shape[2]
    if queries <= keys:
        return attention(q, k[:, :, :queries], v[:, :, :queries], causal=True, **scoring)
    end = torch.arange(1, queries + 1, dtype=torch.int32, device=q.device)
    window = scoring.pop("window", None)
    first = torch.zeros_like(end) if window is None else (end - window).clamp(min=0)
    return attention(q, k, v, key_range=torch.stack((first, end.clamp(max=keys)), -1)[None], **scoring)


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: Any, dtype: torch.dtype, order: Any) -> Tensor:
    """order: the axes from outermost to innermost, if the result must be stored so."""
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    out = attend_top_left(q, k, v, scale=scale) if causal else attention(q, k, v, scale=scale)
    return out if order is None else out.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def replace_attention(module: GraphModule) -> list[Outcome]:
    """Says what became of each attention in the graph, warploom's own included."""
    outcomes = []
    for node in list(module.graph.nodes):
        target = getattr(node.target, "overloadpacket", node.target)
        if target is SDPA:
            if _hides_nothing(node.kwargs.get("attn_mask")):
                node.update_kwarg("attn_mask", None)
            outcomes.append(Outcome("attention", None, reason=_replace(node)))
        elif target is _MULTIHEAD or target in WRITTEN_OUT:
            node.target = WRITTEN_OUT.get(target, node.target)
            outcomes.append(Outcome("attention", None, reason="it is inside nn.MultiheadAttention"))
        elif target is MASKED or node.target is AttentionCall.overload:
            outcomes.append(Outcome("attention", None))
            if target is MASKED and _hides_nothing(node.args[6]):
                q, k, v, scale, softcap, sinks, _, ranges, _ = node.args
                call = AttentionCall(q, k, v, scale, softcap, sinks=sinks)
                node.target, node.args = call.overload, call.flatten()
                if isinstance(ranges, Node) and not ranges.users:
                    module.graph.erase_node(ranges)
    module.recompile()
    return outcomes


def _replace(node: Node) -> str | None:
    given: dict[str, Any] = dict(zip(_ARGUMENTS, node.args, strict=False)) | dict(node.kwargs)
    q, k, v, result = given["query"], given["key"], given["value"], _example(node)
    tensors = [_example(item) for item in (q, k, v)]
    numbers = [_example(given.get(name)) for name in ("scale", "dropout_p", "is_causal")]
    if any(type(item) is not FakeTensor or item.is_nested for item in tensors):
        return "an argument is a nested tensor or a tensor subclass"
    symbolic = [number for number in numbers if not isinstance(number, int | float | None)]
    if any(map(has_free_unbacked_symbols, tensors + symbolic)):
        return "a size or an option depends on a tensor's values"
    scale, dropout, causal = (None if item is None else guard_scalar(item) for item in numbers)
    if given.get("attn_mask") is not None:
        return "it has a mask, which may have holes or biases"
    if dropout:
        return "it has dropout"
    with torch.set_grad_enabled(result.requires_grad):  # under autocast, the result's dtype is not the arguments'
        if reason := attention_fallback_reason(*(item.to(result.dtype) for item in tensors)):
            return reason
    gqa_k, gqa_v = _unrepeated(k), _unrepeated(v)
    if gqa_k and gqa_v and _example(gqa_k).shape[1] == _example(gqa_v).shape[1]:
        k, v = gqa_k, gqa_v
    fits = _takes_layout(node, AttentionCall(result, result, result).empty())
    order = None if fits else list(result.dim_order())
    node.target, node.args, node.kwargs = _attend, (q, k, v, bool(causal), scale, result.dtype, order), {}
    return None


def _takes_layout(node: Node, changed: Tensor) -> bool:
    """Whether the rest of the graph sees no difference if a node has other strides."""
    before = _example(node)
    if all(
        same(size, 1) or same(a, b) for size, a, b in zip(before.shape, before.stride(), changed.stride(), strict=True)
    ):
        return True
    user = next(iter(node.users), None)
    if user is None or len(node.users) > 1 or user.op != "call_method" or user.target not in _ANY_LAYOUT:
        return False
    args, kwargs = map_arg((user.args[1:], user.kwargs), _example)
    return _takes_layout(user, getattr(changed, str(user.target))(*args, **kwargs))


def _unrepeated(node: Node) -> Node | None:
    """x, if a node is `x[:, :, None, :, :].expand(...).reshape(...)`: Transformers' repeat_kv."""
    chain = [node]
    for target in "reshape", "expand", operator.getitem:
        if chain[-1].target != target or len(chain[-1].users) > 1:
            return None
        chain.append(chain[-1].all_input_nodes[0])
    wide, spread, _, narrow = map(_example, chain)
    if chain[2].args[1] != _NEW_AXIS or narrow.dim() != 4 or spread.dim() != 5 or _written_between(node):
        return None
    kept = same_shape([spread.shape[axis] for axis in (0, 1, 3, 4)], narrow.shape)
    return chain[3] if kept and all(same(wide.shape[axis], narrow.shape[axis]) for axis in (0, 2, 3)) else None


def _written_between(node: Node) -> bool:
    """Whether anything but a view stands between the copy and the attention, and so might change its source."""
    node = node.next
    while node.target is not SDPA and node.op != "output":
        if isinstance(_example(node), Tensor | None) and node.target not in ("reshape", "expand", operator.getitem):
            return True
        node = node.next
    return False


def _hides_nothing(mask: Any) -> bool:
    """Transformers builds such a mask for a compiled encoder, and any mask rules out the fastest attention kernels."""
    return _dtype(mask) is torch.bool and _all_ones(mask) and _never_written(mask)


def _dtype(node: Any) -> torch.dtype | None:
    return getattr(_example(node), "dtype", None) if isinstance(node, Node) else None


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

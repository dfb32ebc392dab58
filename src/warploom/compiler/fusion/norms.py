"""Finds RMSNorm and LayerNorm in a decomposed graph, by their arithmetic."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_free_unbacked_symbols

from warploom.compiler.fusion import nodes
from warploom.compiler.fusion.nodes import argument, before_upcast, is_number, is_tensor, name_of, pairs, value

_ROOTS = (torch.rsqrt, torch.sqrt, torch.pow, operator.pow, "rsqrt", "sqrt", "pow")


class FoundNorm(NamedTuple):
    end: Node
    x: Node
    centre: bool
    eps: float
    weight: Node | None = None
    offset: float = 0.0
    bias: Node | None = None

    @property
    def label(self) -> str:
        return "layer norm" if self.centre else "rms norm"


def fix_epsilons(graph: Graph) -> None:
    """Make epsilons constants again in Dynamo's graph, where dynamic=True turns every Python float into a tensor."""
    for node in graph.nodes:
        if node.target in _ROOTS and getattr(argument(node, 0), "target", None) in (operator.add, torch.add, "add"):
            for item in argument(node, 0).all_input_nodes:
                number = item.meta.get("example_value")
                if isinstance(number, torch.SymFloat) and not has_free_unbacked_symbols(number):
                    guard_scalar(number)


def find_norms(graph: Graph) -> Iterator[FoundNorm]:
    for node in graph.nodes:
        if bare := _normalisation(node):
            yield _with_parameters(bare)


def base_of(node: Any, exponent: float) -> Any:
    """The base, if the node raises one to this power."""
    name = name_of(node)
    if name == {0.5: "sqrt", -0.5: "rsqrt"}.get(exponent, "") or (name == "pow" and node.args[1] == exponent):
        return node.args[0]
    if exponent == 2 and name == "mul" and before_upcast(node.args[0]) is before_upcast(node.args[1]):
        return node.args[0]
    return base_of(node.args[0], 0.5) if exponent == -0.5 and name == "reciprocal" else None


def _statistic(node: Any, name: str) -> Any:
    """The tensor, if the node is its "mean" or biased "var" over the last dimension."""
    if isinstance(node, Node) and node.target is operator.getitem and name_of(node.args[0]) == "var_mean":
        if node.args[1] != ("var", "mean").index(name):
            return None
        node = node.args[0]
    elif name_of(node) != name:
        return None
    x, axes = node.args[0], argument(node, 1, "dim")
    keeps = argument(node, 2, "keepdim") if name_of(node) == "mean" else node.kwargs.get("keepdim")
    if not keeps or not axes or list(axes) not in ([-1], [value(x).dim() - 1]):
        return None
    return before_upcast(x) if name == "mean" or node.kwargs.get("correction") == 0 else None


def _subject(node: Any) -> tuple[Any, bool]:
    """What a node is made from, and whether the mean has been taken off."""
    node = before_upcast(node)
    if name_of(node) == "sub" and not node.kwargs:
        x = before_upcast(node.args[0])
        if _statistic(node.args[1], "mean") is x:
            return x, True
    return node, False


def _normalisation(node: Node) -> FoundNorm | None:
    """x / sqrt(mean(x²) + eps), where x may be centred."""
    candidates = [(x, base_of(factor, -0.5)) for x, factor in pairs(node, "mul")]
    if name_of(node) == "div" and not node.kwargs:
        candidates = [(node.args[0], base_of(node.args[1], 0.5))]
    for numerator, padded in candidates:
        for moment, eps in pairs(padded, "add"):
            if not (is_tensor(numerator) and is_number(eps) and eps >= 0):
                continue
            x, centre = _subject(numerator)
            squared = base_of(_statistic(moment, "mean"), 2)
            if _subject(squared) == (x, centre) or (centre and _statistic(moment, "var") is x):
                return FoundNorm(node, x, centre, float(eps)) if value(x).dim() else None
    return None


def _with_parameters(norm: FoundNorm) -> FoundNorm:
    """Follow the result through its weight, bias and casts, as far as the last point where it has x's dtype."""
    x = value(norm.x)
    dtypes = (x.dtype, torch.float32)
    best = norm
    while len(norm.end.users) == 1:
        (user,) = norm.end.users
        if not is_tensor(user) or value(user).dtype not in dtypes or not nodes.same_shape(value(user).shape, x.shape):
            break
        others = [before_upcast(b) for name in ("mul", "add") for a, b in pairs(user, name) if a is norm.end]
        other = others[0] if others and nodes.is_vector(others[0], x.shape[-1]) else None
        if user.target is nodes.CAST or name_of(user) == "clone":
            pass
        elif other is None or value(other).dtype not in dtypes or norm.bias is not None:
            break
        elif name_of(user) == "mul" and norm.weight is None:
            weight, offset = (other, 0.0) if norm.centre else _offset(other, dtypes)
            norm = norm._replace(weight=weight, offset=offset)
        elif name_of(user) == "add" and norm.centre:
            norm = norm._replace(bias=other)
        else:
            break
        norm = norm._replace(end=user)
        if value(user).dtype is x.dtype or value(best.end).dtype is not x.dtype:
            best = norm
    return best


def _offset(weight: Node, dtypes: tuple[torch.dtype, ...]) -> tuple[Node, float]:
    """Gemma's 1 + w. Only a sum made in fp32 is the kernel's: a narrower one rounds, and stays in the graph."""
    if value(weight).dtype is torch.float32:
        for tensor, number in pairs(weight, "add"):
            if is_number(number) and value(before_upcast(tensor)).dtype in dtypes:
                return before_upcast(tensor), float(number)
    return weight, 0.0

"""Finds how much of the element-wise work after a GEMM or a convolution can move into its kernel."""

import contextlib
import heapq
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx import Node

from warploom.compiler.fusion import nodes
from warploom.compiler.fusion.layer import LINEAR, Frame, Gemm
from warploom.compiler.fusion.nodes import CAST, FLOATS, argument, fixed, is_tensor, name_of, same_shape, value
from warploom.compiler.fusion.terms import GEMM, OPERAND, PART, Term, recognised
from warploom.gemm.program import PRIMITIVES
from warploom.gemm.tracer import ALIASES, COMPOSITES, Untranslatable
from warploom.runtime.arguments import C_TYPES

_DTYPES = (*FLOATS, torch.bool)
CASTS = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float", torch.bool: "bool"}
_MOST_NODES = 128
Found = TypeVar("Found")


def is_pointwise(node: Node) -> bool:
    return node.target is CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _translatable(node: Node) -> bool:
    name = name_of(node)
    known = node.target is CAST or name in PRIMITIVES or name in COMPOSITES or name in ALIASES
    return known and is_pointwise(node) and value(node).dtype in _DTYPES


def _half(node: Node) -> int | None:
    """Which half of its argument's columns a node is, if either."""
    split = argument(node, 0) if node.target is operator.getitem else None
    if name_of(split) in ("split", "split_with_sizes") and len(value(split)) == 2:
        whole, index = value(split.args[0]), argument(node, 1)  # type: ignore[union-attr]
    elif name_of(node) == "slice" and argument(node, 4, "step", 1) == 1:
        whole, start = value(node.args[0]), argument(node, 2, "start") or 0
        width = fixed(value(node).shape[-1])
        index = 0 if start == 0 else 1 if width and start in (width, -width) else None
    else:
        return None
    halved = fixed(whole.shape[-1]) and same_shape(whole.shape, (*value(node).shape[:-1], 2 * value(node).shape[-1]))
    return index if halved else None


class Matcher:
    """The element-wise nodes that follow a GEMM, a pair that may be a gate, a user's own call or a convolution."""

    def __init__(self, roots: list[Node], gemms: list[Gemm], order: dict[Node, int], taken: set[Node]) -> None:
        self.roots, self.order, self.taken = roots, order, taken
        self.device, self.dtype = value(roots[0]).device, value(roots[0]).dtype
        self.gemms = {Term(GEMM, gemm.node): gemm for gemm in gemms}
        self.terms: dict[Node, Term] = {}  # of the members, in the graph's order
        self.frames: dict[Node, Frame] = dict.fromkeys(roots)
        self.leaves: dict[Node, Term] = {}
        self.reads: dict[Node, list[Node]] = {}  # the operands of each member
        self.pulled: set[Node] = set()

    def longest(self, fuse: Callable[["Matcher", Node], Found]) -> Found | None:
        """The call that takes in the most nodes, which are then marked as taken.

        fuse: makes the call that gives a node's value, or raises Untranslatable.
        """
        self._grow()
        for end in reversed(self.terms):
            members = self.ancestors(end)
            if self._can_end(end, members):
                with contextlib.suppress(Untranslatable):
                    found = fuse(self, end)
                    self.taken |= members | self.pulled
                    return found
        return None

    def _grow(self) -> None:
        for term, gemm in self.gemms.items():
            self.terms[gemm.node] = self._with_addend(term, gemm)
        if not self.gemms:
            self.terms[self.roots[0]] = Term(GEMM, self.roots[0])
        queue = sorted({(self.order[user], user) for root in self.roots for user in root.users})
        while queue and len(self.terms) < _MOST_NODES:
            _, node = heapq.heappop(queue)
            if node not in self.terms and node not in self.taken:
                with contextlib.suppress(Untranslatable):
                    self._admit(node)
                    for user in node.users:
                        heapq.heappush(queue, (self.order[user], user))

    def _with_addend(self, term: Term, gemm: Gemm) -> Term:
        node = gemm.node
        if name_of(node) != "addmm":
            return Term("add", term, self._term(gemm.bias, node)) if gemm.bias else term
        alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
        term = term if alpha == 1 else Term("mul", term, self._term(alpha, node))
        if beta == 0:
            return term
        addend = self._term(node.args[0], node)
        return Term("add", term, addend if beta == 1 else Term("mul", addend, self._term(beta, node)))

    def _admit(self, node: Node) -> None:
        inside = [item for item in node.all_input_nodes if item in self.terms]
        term, frame = self.terms[inside[0]], self.frames[inside[0]]
        if nodes.keeps_rows(node):
            if not same_shape(value(node).shape, value(inside[0]).shape):
                if not self.gemms:  # the user's own operands broadcast against the shape that the call has
                    raise Untranslatable("a reshape")
                frame = tuple(argument(node, 1)[:-1])
        elif name_of(node) in ("split", "split_with_sizes"):
            pass
        elif (half := _half(node)) is not None:
            term = Term(PART, term, half)
        elif _translatable(node) and all(
            is_tensor(i) and same_shape(value(i).shape, value(node).shape) for i in inside
        ):
            term = self._operation(node, node)
        else:
            raise Untranslatable(node.name)
        self.terms[node], self.frames[node] = term, frame

    def _operation(self, node: Node, reader: Node) -> Term:
        if node.target is not CAST:
            if any(isinstance(item, Node) for item in node.kwargs.values()):
                raise Untranslatable("a tensor as a keyword")
            return recognised(Term(str(name_of(node)), *(self._term(i, reader) for i in node.args), **node.kwargs))
        term, before, after = self._term(node.args[0], reader), value(node.args[0]).dtype, value(node).dtype
        # As in Inductor, values stay in fp32 through the casts that only mark the edges of PyTorch's operators.
        if not isinstance(term, Term):
            raise Untranslatable("a cast of a constant")
        return term if before in FLOATS and after in (torch.float32, self.dtype) else Term(CASTS[after], term)

    def _term(self, item: Any, reader: Node) -> Any:
        """An argument of a member, as a term or a number."""
        if not isinstance(item, Node):
            return item
        if item in self.terms:
            return self.terms[item]
        if name_of(item) == "full" and type(item.args[1]) in (bool, int, float):
            return (bool if value(item).dtype is torch.bool else float)(argument(item, 1))
        if not is_tensor(item) or value(item).dtype not in _DTYPES or value(item).device != self.device:
            raise Untranslatable(f"{item.name} as an operand")
        if item.target is CAST and value(item).dtype is torch.float32 and item not in self.taken:
            source = value(item.args[0]).dtype
            if source in C_TYPES and source is not torch.bool:  # the kernel upcasts its operands itself
                item = argument(item, 0)
        if self._in_users_epilogue(item):
            self.pulled.add(item)
            return self._operation(item, reader)
        self.reads.setdefault(reader, []).append(item)
        return self.leaves.setdefault(item, Term(OPERAND, item))

    def _in_users_epilogue(self, node: Node) -> bool:
        """Arithmetic on the operands alone, which wl.linear would also have done in the kernel."""
        root = self.roots[0]
        if self.gemms or root.target is not LINEAR or self.order[node] < self.order[root] or node in self.taken:
            return False
        return _translatable(node) and value(node).dtype in (torch.float32, torch.bool) and len(self.pulled) < 16

    def ancestors(self, end: Node) -> set[Node]:
        return set(nodes.reachable(end, lambda node: filter(self.terms.__contains__, node.all_input_nodes)))

    def _can_end(self, end: Node, members: set[Node]) -> bool:
        """No value but the last may be read from outside, which also keeps the operands from depending on the call."""
        if not members.issuperset(self.roots) or any(not members.issuperset(n.users) for n in members - {end}):
            return False
        return end in self.roots or (is_pointwise(end) and not nodes.keeps_rows(end))

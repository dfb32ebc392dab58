"""Sorts the arithmetic after a GEMM into the operator's arguments, in the order in which it applies them."""

from typing import Any

import torch
from torch.fx import Node

from warploom.compiler.fusion import nodes
from warploom.compiler.fusion.layer import Block, Gemm, Layer
from warploom.compiler.fusion.matcher import CASTS, Matcher
from warploom.compiler.fusion.nodes import CAST, FLOATS, is_number, is_vector, same_shape, value
from warploom.compiler.fusion.terms import OPERAND, PART, Term, to_program
from warploom.gemm.tracer import Untranslatable
from warploom.ops.linear.api import MAX_OPERANDS, LinearCall
from warploom.runtime.checks import ACTIVATIONS


class EpilogueParser:
    """Walks from the GEMM to `result`. A step can be an argument only if nothing else reads the value before it."""

    def __init__(self, result: Term) -> None:
        self.result = result
        self.users: dict[Term, list[Term]] = {}
        for term in result.walk():
            for item in term.inputs:
                self.users.setdefault(item, []).append(term)

    def _step(self, h: Term, name: str) -> tuple[Term | None, Any]:
        """The only reader of h, if it is this binary operation, and its other argument."""
        users = self.users.get(h, [])
        if len(users) != 1 or users[0].name != name or users[0].kwargs or len(users[0].args) != 2:
            return None, None
        a, b = users[0].args
        return users[0], b if a is h else a

    def _activated(self, h: Term) -> tuple[Term, str | None]:
        users = self.users.get(h, [])
        if len(users) == 1 and users[0].name in ACTIVATIONS and not users[0].kwargs:
            return users[0], users[0].name
        return h, None


class _GemmEpilogue(EpilogueParser):
    def fill(self, layer: Layer, gemms: dict[Term, Gemm]) -> Term:
        """Returns the term that the arguments reach. Two GEMMs, or the halves of one, must meet in a gate."""
        call: Any = layer.call
        sides = [self._biased(term, gemm) for term, gemm in gemms.items()]
        if len(sides) == 1:
            h, block = sides[0]
            users = self.users.get(h, [])
            halves = {term.args[1] for term in users if term.name == PART}
            if len(users) == 2 and halves == {0, 1} and block.gemm.has_halves:
                sides = [(term, block._replace(half=term.args[1])) for term in users]
        activated = [(*self._activated(h), block) for h, block in sides]
        activated.sort(key=lambda side: (side[1] is None, side[2].half or 0))
        h, call.activation, _ = activated[0]
        layer.blocks = [block for _, _, block in activated]
        if len(sides) == 2:
            h, call.gated = self._gate(h, sides, layer.blocks), True

        user, other = self._step(h, "mul")
        if user and is_number(other):
            h, call.factor = user, float(other)
        elif user and is_vector(float_operand(other), value(layer.end).shape[-1]):
            h, call.scale = user, float_operand(other)
        user, other = self._step(h, "add")
        if user and float_operand(other):
            h, call.residual = user, float_operand(other)
        return h

    def _biased(self, h: Term, gemm: Gemm) -> tuple[Term, Block]:
        user, other = self._step(h, "add")
        bias = float_operand(other)
        if user and is_vector(bias, gemm.width) and value(bias).dtype in (value(gemm.x).dtype, torch.float32):
            return user, Block(gemm, bias)
        return h, Block(gemm)

    def _gate(self, gate: Term, sides: list[tuple[Term, Block]], blocks: list[Block]) -> Term:
        user, other = self._step(gate, "mul")
        up = next(h for h, block in sides if block is blocks[1])
        bias_dtypes = {value(block.bias).dtype for block in blocks if block.bias}
        if user is None or other is not up or len(self.users[up]) != 1 or len(bias_dtypes) > 1:
            raise Untranslatable("two GEMMs that are not a gate")
        return user


def float_operand(item: Any) -> Node | None:
    is_operand = isinstance(item, Term) and item.name == OPERAND
    return item.args[0] if is_operand and value(item.args[0]).is_floating_point() else None


def fuse_linear(matcher: Matcher, end: Node) -> Layer:
    root, result, gemms = matcher.roots[0], matcher.terms[end], matcher.gemms
    if end not in matcher.roots and not _can_write(end):
        raise Untranslatable("a result that the kernel should not write")
    while result.name == CASTS[value(end).dtype] and value(end).dtype is not torch.float32:
        result = result.args[0]  # the kernel rounds as it stores
    call = LinearCall(None) if gemms else LinearCall.from_node(root)  # type: ignore[arg-type]
    layer = Layer(call, end, matcher.frames[end])
    h = _GemmEpilogue(result).fill(layer, gemms) if gemms else matcher.terms[root]
    if h is not result:  # whatever remains is a program
        call.program, call.operands = to_program(result, h)
    if len(call.operands) > MAX_OPERANDS:
        raise Untranslatable("too many operands")
    if gemms:
        _choose_frame(layer, matcher)
    return layer


def _can_write(end: Node) -> bool:
    upcasts = end.target is CAST and value(end).dtype is torch.float32
    if upcasts and any(user.op != "output" for user in nodes.readers(end)):
        return False  # Inductor upcasts as it reads, with half the traffic
    return value(end).dtype in FLOATS and nodes.is_contiguous(value(end))


def _choose_frame(layer: Layer, matcher: Matcher) -> None:
    """The call sees x as a matrix, unless an operand broadcasts over some of the leading dimensions only."""
    wanted, members = {layer.call.residual, *layer.call.operands}, matcher.ancestors(layer.end)
    reads = [(node, item) for node in matcher.terms if node in members for item in matcher.reads.get(node, ())]
    reads = [(node, item) for node, item in reads if item in wanted]
    flat = value(matcher.roots[0]).dim() == 2
    broadcasts = []
    for reader, operand in reads:
        tensor = value(operand)
        if tensor.dim() <= 1 or (tensor.dim() == 2 and nodes.same(tensor.shape[0], 1)):
            continue
        whole = same_shape(tensor.shape[:-1], value(reader).shape[:-1]) and nodes.has_one_row_stride(tensor)
        if flat and whole:
            layer.flattened.add(operand)
        else:
            broadcasts.append((reader, operand))
    if not broadcasts:
        return
    shape, layer.frame = value(broadcasts[0][0]).shape, matcher.frames[broadcasts[0][0]]
    agree = all(same_shape(value(node).shape, shape) and item not in layer.flattened for node, item in broadcasts)
    if not agree or (layer.frame is not None and layer.end_frame is None):
        raise Untranslatable("operands that broadcast in different shapes")

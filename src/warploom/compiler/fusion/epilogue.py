"""Sorts the arithmetic after a GEMM into the operator's arguments, in the order in which it applies them."""

from typing import Any

import torch
from torch.fx import Node

from warploom.compiler.fusion.layer import Block, Gemm, Layer
from warploom.compiler.fusion.nodes import is_number, is_vector, value
from warploom.compiler.fusion.terms import OPERAND, PART, Term, to_program
from warploom.gemm.tracer import Untranslatable
from warploom.ops.linear.api import MAX_OPERANDS
from warploom.runtime.checks import ACTIVATIONS


class EpilogueParser:
    """Peels `result` from the inside. A step can be an argument only if nothing else reads the value before it."""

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


class GemmEpilogue(EpilogueParser):
    def __init__(self, layer: Layer, result: Term) -> None:
        super().__init__(result)
        self.layer = layer

    def fill(self, gemms: dict[Term, Gemm]) -> None:
        """For GEMMs of the graph's own. Two of them, or the halves of one, must meet in a gate."""
        layer = self.layer
        sides = [self._biased(term, gemm) for term, gemm in gemms.items()]
        if len(sides) == 1:
            h, block = sides[0]
            users = self.users.get(h, [])
            if len(users) == 2 and {term.args[1] for term in users if term.name == PART} == {0, 1}:
                sides = [(term, block._replace(half=term.args[1])) for term in users]
        activated = [(*self._activated(h), block) for h, block in sides]
        activated.sort(key=lambda side: (side[1] is None, side[2].half or 0))
        h, layer.activation, _ = activated[0]
        layer.blocks = [block for _, _, block in activated]
        if layer.gated:
            h = self._gate(h, sides, layer.blocks)

        user, other = self._step(h, "mul")
        if user and is_number(other):
            h, layer.scale = user, float(other)
        elif user and is_vector(float_operand(other), value(layer.end).shape[-1]):
            h, layer.scale = user, float_operand(other)
        user, other = self._step(h, "add")
        if user and float_operand(other):
            h, layer.residual = user, float_operand(other)
        self.finish(h)

    def finish(self, h: Term) -> None:
        """Whatever remains is a program."""
        if h is not self.result:
            self.layer.program, self.layer.operands = to_program(self.result, h)
        if len(self.layer.operands) > MAX_OPERANDS:
            raise Untranslatable("too many operands")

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

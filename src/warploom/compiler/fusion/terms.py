"""Element-wise arithmetic as terms without shapes or dtypes, in which activations are recognised."""

import math
import operator
from collections.abc import Callable
from typing import Any

from warploom.compiler.fusion.nodes import reachable, value
from warploom.gemm.program import Program
from warploom.gemm.tracer import Untranslatable, Value, trace_function

# Leaves hold a graph node. PART is half of the columns of a term, and its second argument says which half.
GEMM, OPERAND, PART = "gemm", "operand", "part"

_SMOOTH: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "pow": math.pow,
    "reciprocal": lambda x: 1 / x,
    "exp": math.exp,
    "erf": math.erf,
    "tanh": math.tanh,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
}
_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "silu": lambda x: x / (1 + math.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}
_PROBES = (0.7, -0.3, 1.3, -1.1, 2.1, -1.9, 3.2, -2.7, 5.5, -4.5, 11.0, -9.0, 0.01, 150.0, -150.0)
_AGREEMENT = 2e-7  # fp32's own rounding: constants are often written to ten digits, and the two GELUs differ by 5e-4


class Term:
    """An operation under its PyTorch name. Its arguments are terms and numbers."""

    def __init__(self, name: str, *args: Any, **kwargs: Any) -> None:
        self.name, self.args, self.kwargs = name, args, kwargs

    @property
    def inputs(self) -> list["Term"]:
        return [item for item in self.args if isinstance(item, Term)]

    def walk(self, stop: "Term | None" = None) -> list["Term"]:
        """This term and each of those under it, nearest first."""
        return reachable(self, lambda term: () if term is stop else term.inputs)

    def fold(self, known: dict["Term", Any], apply: Callable[..., Any]) -> Any:
        if self not in known:
            args = [item.fold(known, apply) if isinstance(item, Term) else item for item in self.args]
            known[self] = apply(self.name, *args, **self.kwargs)
        return known[self]


def recognised(term: Term) -> Term:
    """The term as one activation, if it is one.

    There are many spellings of each, so they are told by their values. That is sound because only smooth operations
    are evaluated: a clamp or a comparison, which could hide a difference between two probes, never matches.
    """
    if term.name not in ("mul", "div", "add"):
        return term
    for inner in term.walk()[1:24]:
        for name, activation in _ACTIVATIONS.items():
            try:
                gaps = (abs(term.fold({inner: x}, _evaluate) - activation(x)) / abs(x) for x in _PROBES)
                if all(gap < _AGREEMENT for gap in gaps):
                    return Term(name, inner)
            except (KeyError, TypeError, ValueError, ArithmeticError):  # not a smooth function of `inner` alone
                break
    return term


def _evaluate(name: str, *args: Any, **kwargs: Any) -> float:
    return _SMOOTH[name](*args, **kwargs)


def to_program(term: Term, h: Term) -> tuple[Program, tuple[Any, ...]]:
    """The program that computes `term` from `h`, and the graph nodes that are its operands."""
    rest = [item for item in term.walk(stop=h) if item is not h]
    if any(item.name in (GEMM, PART) for item in rest):
        raise Untranslatable("a program reads one GEMM")
    operands = [item for item in rest if item.name == OPERAND]

    def function(first: Value, *others: Value) -> Value:
        return term.fold({h: first, **dict(zip(operands, others, strict=True))}, first.trace.call)

    program, _ = trace_function(function, [value(item.args[0]) for item in operands])
    return program, tuple(item.args[0] for item in operands)

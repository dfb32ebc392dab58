"""An element-wise fp32 program: the form in which an epilogue is cached, run in PyTorch and written as CUDA."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F


class Primitive(NamedTuple):
    cuda: str  # an expression of floats {0}, {1}, ...; truth values are 0 and 1
    reference: Callable[..., torch.Tensor]
    boolean: bool = False

    @property
    def arity(self) -> int:
        return sum(f"{{{index}}}" in self.cuda for index in range(3))


PRIMITIVES = {
    "add": Primitive("{0} + {1}", torch.add),
    "sub": Primitive("{0} - {1}", torch.sub),
    "mul": Primitive("{0} * {1}", torch.mul),
    "div": Primitive("divide({0}, {1})", torch.div),
    "pow": Primitive("powf({0}, {1})", torch.pow),
    "maximum": Primitive("maximum({0}, {1})", torch.maximum),
    "minimum": Primitive("minimum({0}, {1})", torch.minimum),
    "neg": Primitive("-{0}", torch.neg),
    "abs": Primitive("fabsf({0})", torch.abs),
    "sign": Primitive("({0} > 0) - ({0} < 0)", torch.sign),
    "floor": Primitive("floorf({0})", torch.floor),
    "ceil": Primitive("ceilf({0})", torch.ceil),
    "round": Primitive("rintf({0})", torch.round),
    "trunc": Primitive("truncf({0})", torch.trunc),
    "sqrt": Primitive("square_root({0})", torch.sqrt),
    "rsqrt": Primitive("rsqrtf({0})", torch.rsqrt),
    "exp": Primitive("expf({0})", torch.exp),
    "exp2": Primitive("exp2f({0})", torch.exp2),
    "expm1": Primitive("expm1f({0})", torch.expm1),
    "log": Primitive("logf({0})", torch.log),
    "log2": Primitive("log2f({0})", torch.log2),
    "log1p": Primitive("log1pf({0})", torch.log1p),
    "sin": Primitive("sine({0})", torch.sin),
    "cos": Primitive("cosine({0})", torch.cos),
    "erf": Primitive("erff({0})", torch.erf),
    "tanh": Primitive("tanhf({0})", torch.tanh),
    "sigmoid": Primitive("sigmoid({0})", torch.sigmoid),
    "relu": Primitive("maximum({0}, 0.0f)", torch.relu),
    "silu": Primitive("{0} * sigmoid({0})", F.silu),
    "gelu": Primitive("gelu({0})", F.gelu),
    "gelu_tanh": Primitive("gelu_tanh({0})", partial(F.gelu, approximate="tanh")),
    "half": Primitive("widen(narrow<f16>({0}))", torch.Tensor.half),
    "bfloat16": Primitive("widen(narrow<bf16>({0}))", torch.Tensor.bfloat16),
    "where": Primitive("{0} != 0 ? {1} : {2}", lambda mask, yes, no: torch.where(mask != 0, yes, no)),
    "lt": Primitive("{0} < {1}", torch.lt, boolean=True),
    "le": Primitive("{0} <= {1}", torch.le, boolean=True),
    "gt": Primitive("{0} > {1}", torch.gt, boolean=True),
    "ge": Primitive("{0} >= {1}", torch.ge, boolean=True),
    "eq": Primitive("{0} == {1}", torch.eq, boolean=True),
    "ne": Primitive("{0} != {1}", torch.ne, boolean=True),
    "logical_not": Primitive("{0} == 0", torch.logical_not, boolean=True),
    "logical_and": Primitive("{0} != 0 && {1} != 0", torch.logical_and, boolean=True),
    "logical_or": Primitive("{0} != 0 || {1} != 0", torch.logical_or, boolean=True),
    "logical_xor": Primitive("({0} != 0) != ({1} != 0)", torch.logical_xor, boolean=True),
}

_CHEAP = {"add", "sub", "mul", "maximum", "minimum", "neg", "abs", "relu", "half", "bfloat16", "where"}

# A step is (name, *arguments). A primitive's arguments are earlier steps; a leaf's is an index into its own kind.
Step = tuple[Any, ...]
ACCUMULATOR, OPERAND, NUMBER = LEAVES = "accumulator", "operand", "number"


def _expression(step: Step) -> str:
    name, *arguments = step
    leaves = {ACCUMULATOR: "sums[{0}]", OPERAND: "values{0}[i]", NUMBER: "a.numbers[{0}]"}
    if name in leaves:
        return leaves[name].format(*arguments)
    return PRIMITIVES[name].cuda.format(*(f"v{argument}" for argument in arguments))


class Program(NamedTuple):
    """The last step is the result. Numbers stand apart from the steps so that a new value needs no new kernel."""

    steps: tuple[Step, ...]
    numbers: tuple[float, ...]

    def fold(self, leaves: dict[str, Sequence[Any]], apply: Callable[..., Any]) -> Any:
        """Walk the steps over any kind of value, with `apply(name, *values)` for each primitive."""
        values: list[Any] = []
        for name, *arguments in self.steps:
            values.append(
                leaves[name][arguments[0]] if name in LEAVES else apply(name, *(values[i] for i in arguments))
            )
        return values[-1]

    def evaluate(self, sums: Sequence[torch.Tensor], operands: Sequence[torch.Tensor]) -> torch.Tensor:
        """The program's meaning, in the dtype of the sums."""
        like = sums[0]
        leaves: dict[str, Sequence[Any]] = {
            ACCUMULATOR: sums,
            OPERAND: [operand.to(like.dtype) for operand in operands],
            NUMBER: [like.new_ones(()) * number for number in self.numbers],
        }
        result = self.fold(leaves, lambda name, *values: PRIMITIVES[name].reference(*values).to(like.dtype))
        return result.expand_as(like)

    def effort(self) -> tuple[int, int]:
        """How many steps take an instruction or two, and how many take ten or more."""
        names = [name for name, *_ in self.steps if name not in LEAVES]
        cheap = sum(name in _CHEAP or PRIMITIVES[name].boolean for name in names)
        return cheap, len(names) - cheap

    def source(self, operands: int) -> str:
        """For gemm/epilogue.cuh. The arguments hold a view `operand<i>` of type `Operand<i>` for each operand."""
        each = range(operands)
        lines = [
            '#include "gemm/functions.cuh"',
            '#include "include/view.cuh"',
            f"struct Program {{\n  static constexpr int OPERANDS = {operands};",
            "  template <int N> struct Operands {",
            *(f"    Loaded<N, Operand{i}> values{i};" for i in each),
            "    INLINE void read(const Arguments& a, int row, int column, int end) {",
            *(f"      values{i} = load<N>(a.operand{i}, row_start(a.operand{i}, row), column, end);" for i in each),
            "    }",
            "    INLINE float finish(const Arguments& a, const float* sums, int i) const {",
            *(f"      [[maybe_unused]] const float v{i} = {_expression(step)};" for i, step in enumerate(self.steps)),
            f"      return v{len(self.steps) - 1};\n    }}\n  }};",
            "  static INLINE void prefetch_operands(const Arguments& a, int row, int column) {",
            *(f"    prefetch(a.operand{i}, row, column);" for i in each),
            "  }\n};",
        ]
        return "\n".join(lines)

    def dumps(self) -> str:
        """As text, which is how a program passes through a compiled graph."""
        return json.dumps(self)


@lru_cache(maxsize=1024)
def loads(text: str) -> Program:
    steps, numbers = json.loads(text)
    return Program(tuple(map(tuple, steps)), tuple(numbers))

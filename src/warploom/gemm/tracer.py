"""Turns an element-wise PyTorch function into a Program, by running it on stand-ins for tensors.

A function is traced on every call. That costs a few microseconds an operation, and means that a changed closure,
global or module attribute can never leave a stale kernel in use.

All arithmetic is fp32. Operands of every dtype but bool are converted first, and a cast to 16 bits rounds once.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any, NoReturn, TypeGuard

import numpy as np
import torch
from torch.autograd.forward_ad import unpack_dual

from warploom.gemm.program import ACCUMULATOR, NUMBER, OPERAND, PRIMITIVES, Program, Step
from warploom.torch_private.tracing import compiling_here, recording

MAX_STEPS = 256
_NUMBERS = (float, int, Real)  # the first two only spare the abstract class's slow check
_LEADING = ("condition", "input", "other")  # PyTorch's names for a function's first parameters, in their order
_KEEP_MASKS = ("mul", "maximum", "minimum", "where", "add", "sign")  # given only masks, these return one


class Untranslatable(ValueError):
    """An epilogue does something that the kernel cannot."""


def _refuse(operation: str, why: str = "") -> NoReturn:
    raise Untranslatable(f"epilogue uses {operation}, which warploom cannot translate{why and ': '}{why}")


def _is_host_scalar(item: Any) -> TypeGuard[torch.Tensor]:
    """PyTorch lets such a tensor meet one on any device, as a number would."""
    if type(item) is not torch.Tensor or compiling_here() or recording():
        return False
    return item.is_cpu and item.dim() == 0 and not item.requires_grad and unpack_dual(item).tangent is None


class Trace:
    """The steps so far. Tensors that the function closes over join the operands, and are read live like them."""

    def __init__(self, operands: Sequence[Any] = (), limit: int | None = MAX_STEPS) -> None:
        self.limit = limit
        self.steps: list[Step] = []
        self.numbers: list[float] = []
        self.operands = list(operands)

    def emit(self, step: Step, boolean: bool = False) -> "Value":
        if len(self.steps) == self.limit:
            raise Untranslatable(f"epilogue is longer than the limit of {MAX_STEPS} steps")
        self.steps.append(step)
        return Value(self, len(self.steps) - 1, boolean)

    def operand(self, index: int) -> "Value":
        return self.emit((OPERAND, index), self.operands[index].dtype is torch.bool)

    def value(self, item: object) -> "Value":
        if isinstance(item, Value):
            if item.trace is not self:
                _refuse("a value kept from an earlier call")
            return item
        if isinstance(item, _NUMBERS):
            self.numbers.append(float(item))
            return self.emit((NUMBER, len(self.numbers) - 1), isinstance(item, bool))
        if isinstance(item, np.bool_) or _is_host_scalar(item):
            return self.value(item.item())
        if not isinstance(item, torch.Tensor):
            _refuse(f"a {type(item).__name__} as a value")
        for index, known in enumerate(self.operands):
            if known is item:
                return self.operand(index)
        self.operands.append(item)
        return self.operand(len(self.operands) - 1)

    def apply(self, name: str, *items: object) -> "Value":
        """Record one primitive."""
        values = [self.value(item) for item in items]
        closed = name in _KEEP_MASKS and all(v.boolean for v in values[-2:])
        if closed and name == "add":  # in PyTorch, True + True is True
            name = "logical_or"
        return self.emit((name, *[value.index for value in values]), closed or PRIMITIVES[name].boolean)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> "Value":
        """Record the PyTorch function, tensor method or operator of this name."""
        in_place = kwargs.pop("inplace", False) or (name.endswith("_") and not name.endswith("__"))
        plain = ALIASES.get(name.strip("_"), name.strip("_"))
        if kwargs:
            if kwargs.pop("out", None) is not None:
                _refuse(f"`{name}` with out=")
            args += tuple(kwargs.pop(key) for key in _LEADING if key in kwargs)
        if plain in COMPOSITES:
            try:
                result = COMPOSITES[plain](self, *args, **kwargs)
            except TypeError:
                _refuse(f"`{name}` with {', '.join(f'{key}=' for key in kwargs) or 'these arguments'}")
        elif plain not in PRIMITIVES:
            _refuse(f"`{name}`")
        elif kwargs or len(args) != PRIMITIVES[plain].arity:
            _refuse(f"`{name}` with {', '.join(f'{key}=' for key in kwargs) or 'these arguments'}")
        else:
            result = self.apply(plain, *args)
        if not in_place:
            return result
        if not isinstance(args[0], Value) or self.steps[args[0].index][0] == OPERAND:
            _refuse(f"`{name}` on an operand", "operands are never written")
        args[0].index = result.index
        return args[0]

    def finish(self, result: object) -> Program:
        if not isinstance(result, (Value, torch.Tensor, Real)):
            raise Untranslatable(f"epilogue must return one tensor, not {type(result).__name__}")
        last = self.value(result).index
        return Program(tuple(self.steps[: last + 1]), tuple(self.numbers))


class Value:
    """Stands in for an fp32 or boolean tensor."""

    __slots__ = ("boolean", "index", "trace")
    __array_ufunc__ = None  # so that `numpy_scalar * value` comes to __rmul__

    def __init__(self, trace: Trace, index: int, boolean: bool) -> None:
        self.trace, self.index, self.boolean = trace, index, boolean

    @property
    def dtype(self) -> torch.dtype:
        return torch.bool if self.boolean else torch.float32

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> "Value":
        kwargs = kwargs or {}
        for item in (*args, *kwargs.values()):
            if isinstance(item, Value):
                if function is torch.Tensor.where:
                    return _where_method(item.trace, *args, **kwargs)
                return item.trace.call(function.__name__, *args, **kwargs)
        _refuse(f"`{function.__name__}`")

    def __getattr__(self, name: str) -> Callable[..., "Value"]:
        if name.startswith("__"):
            raise AttributeError(name)
        plain = name.rstrip("_")
        if plain not in PRIMITIVES and plain not in COMPOSITES and plain not in ALIASES:
            _refuse(f"`{name}`")
        return partial(_where_method, self.trace, self) if name == "where" else partial(self.trace.call, name, self)

    def __bool__(self) -> NoReturn:
        _refuse("a tensor in `if`, `and`, `or`, `min` or `max`", "use torch.where, torch.minimum or torch.maximum")

    def __float__(self) -> NoReturn:
        _refuse("a tensor as a Python number", "use torch's functions, not math's")

    __int__ = __round__ = __trunc__ = __float__

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("a tensor as a NumPy array", "use torch's functions, not NumPy's")


def _where_method(trace: Trace, a: Any, condition: Any, other: Any) -> Value:
    """Unlike the function of the same name, the method takes the condition second."""
    return trace.apply("where", condition, a, other)


def _define_operators() -> None:
    def define(method: str, name: str, order: int = 1) -> None:
        setattr(Value, f"__{method}__", lambda *values: values[0].trace.call(name, *values[::order]))

    untranslatable = "floordiv", "mod", "matmul", "lshift", "rshift"  # defined so that the error names them
    for name in ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor", *untranslatable):
        define(name, name)
        define(f"r{name}", name, order=-1)
        define(f"i{name}", f"{name}_")
    for name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne", "getitem", "setitem", "len"):
        define(name, name)


_define_operators()


def _add(trace: Trace, name: str, a: Any, b: Any, alpha: float = 1) -> Value:
    if alpha == 1:
        return trace.apply(name, a, b)
    a, b = trace.value(a), trace.value(b)
    return trace.apply(name, a, b * (bool(alpha) if a.boolean and b.boolean else alpha))


def _div(trace: Trace, a: Any, b: Any, *, rounding_mode: None = None) -> Value:
    if rounding_mode:
        _refuse("`div` with rounding_mode=")
    return trace.apply("div", a, b)


def _pow(trace: Trace, base: Any, exponent: Any) -> Value:
    if not isinstance(exponent, _NUMBERS) or exponent not in (-0.5, 0.5, 2, 3):
        return trace.apply("pow", base, exponent)
    if exponent in (-0.5, 0.5):  # as in PyTorch; these differ from powf at -0 and -inf
        return trace.apply("sqrt" if exponent == 0.5 else "rsqrt", base)
    base = _cast(trace, base, torch.float32)
    square = trace.apply("mul", base, base)
    return square if exponent == 2 else trace.apply("mul", square, base)


def _clamp(trace: Trace, a: Any, min: Any = None, max: Any = None) -> Value:
    a = a if min is None else trace.apply("maximum", a, min)
    return trace.value(a if max is None else trace.apply("minimum", a, max))


def _extreme(trace: Trace, name: str, a: Any, b: Any = None, **reduction: Any) -> Value:
    if reduction or not isinstance(b, Value | torch.Tensor):
        _refuse(f"`{name[:3]}` over a dimension")
    return trace.apply(name, a, b)


def _bitwise(trace: Trace, name: str, *items: Any) -> Value:
    values = [trace.value(item) for item in items]
    if not all(value.boolean for value in values):
        _refuse(f"bitwise `{name}` on numbers", "only masks can be combined")
    return trace.apply(f"logical_{name}", *values)


def _cast(trace: Trace, a: Any, dtype: Any) -> Value:
    a, dtype = trace.value(a), dtype.dtype if isinstance(dtype, Value | torch.Tensor) else dtype
    if dtype is torch.bool:
        return a if a.boolean else trace.apply("ne", a, 0)
    if dtype is torch.float32:
        return trace.apply("mul", a, 1) if a.boolean else a
    if dtype is not torch.float16 and dtype is not torch.bfloat16:
        _refuse(f"`to` {dtype}")
    return trace.apply("half" if dtype is torch.float16 else "bfloat16", a)


def _gelu(trace: Trace, a: Any, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        _refuse(f"`gelu` with approximate={approximate!r}")
    return trace.apply("gelu" if approximate == "none" else "gelu_tanh", a)


def _softplus(trace: Trace, a: Any, beta: float = 1, threshold: float = 20) -> Value:
    scaled = a * beta
    return trace.apply("where", scaled > threshold, a, scaled.exp().log1p() / beta)


def _lerp(trace: Trace, a: Any, end: Any, weight: Any) -> Value:
    """From the nearer end, as in PyTorch, so that a weight of 1 gives exactly `end`."""
    a, end, weight = map(trace.value, (a, end, weight))
    near = weight.abs() < 0.5
    return a.where(near, end).addcmul(weight.where(near, weight - 1), end - a)


def _masked_fill(trace: Trace, a: Any, mask: Any, value: Any) -> Value:
    a = trace.value(a)
    return trace.apply("where", mask, _cast(trace, value, torch.bool) if a.boolean else value, a)


def _nan_to_num(trace: Trace, a: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    largest = torch.finfo(torch.float32).max
    return (
        a.masked_fill(a != a, nan or 0)
        .masked_fill(a == math.inf, largest if posinf is None else posinf)
        .masked_fill(a == -math.inf, -largest if neginf is None else neginf)
    )


def _dropout(trace: Trace, a: Any, p: float = 0.5, training: bool = True) -> Value:
    if training and p:
        _refuse("`dropout` in training", "it is random")
    return a


# Operations that are spelled in primitives. Parameters carry PyTorch's names, since callers may use them as keywords.
COMPOSITES: dict[str, Callable[..., Value]] = {
    "add": lambda t, a, other, *, alpha=1: _add(t, "add", a, other, alpha),
    "sub": lambda t, a, other, *, alpha=1: _add(t, "sub", a, other, alpha),
    "rsub": lambda t, a, other, *, alpha=1: _add(t, "sub", other, a, alpha),
    "div": _div,
    "pow": _pow,
    "square": lambda t, a: _pow(t, a, 2),
    "reciprocal": lambda t, a: t.apply("div", 1, a),
    "pos": lambda t, a: a,
    "dropout": _dropout,
    "clone": lambda t, a: t.apply("mul", a, True),
    "clamp": _clamp,
    "clamp_min": lambda t, a, min: _clamp(t, a, min=min),
    "clamp_max": lambda t, a, max: _clamp(t, a, max=max),
    "max": lambda t, *args, **kwargs: _extreme(t, "maximum", *args, **kwargs),
    "min": lambda t, *args, **kwargs: _extreme(t, "minimum", *args, **kwargs),
    "masked_fill": _masked_fill,
    "addcmul": lambda t, a, tensor1, tensor2, *, value=1: _add(t, "add", a, t.apply("mul", tensor1, tensor2), value),
    "lerp": _lerp,
    "isnan": lambda t, a: t.apply("ne", a, a),
    "isinf": lambda t, a: a.abs() == math.inf,
    "isfinite": lambda t, a: a.abs() < math.inf,
    "nan_to_num": _nan_to_num,
    "zeros_like": lambda t, a: t.value(False if a.boolean else 0),
    "ones_like": lambda t, a: t.value(True if a.boolean else 1),
    "full_like": lambda t, a, fill_value: t.value(bool(fill_value) if a.boolean else float(fill_value)),
    "and": lambda t, a, b: _bitwise(t, "and", a, b),
    "or": lambda t, a, b: _bitwise(t, "or", a, b),
    "xor": lambda t, a, b: _bitwise(t, "xor", a, b),
    "invert": lambda t, a: _bitwise(t, "not", a),
    "to": _cast,
    "float": lambda t, a: _cast(t, a, torch.float32),
    "bool": lambda t, a: _cast(t, a, torch.bool),
    "gelu": _gelu,
    "softplus": _softplus,
    "mish": lambda t, a: a * _softplus(t, a).tanh(),
    "leaky_relu": lambda t, a, negative_slope=0.01: t.apply("where", a > 0, a, a * negative_slope),
    "elu": lambda t, a, alpha=1.0: t.apply("where", a > 0, a, a.expm1() * alpha),
    "celu": lambda t, a, alpha=1.0: t.apply("where", a > 0, a, (a / alpha).expm1() * alpha),
    "selu": lambda t, a: a.elu(1.6732632423543772) * 1.0507009873554805,
    "log_sigmoid": lambda t, a: a.clamp_max(0) - (-a.abs()).exp().log1p(),
    "tanhshrink": lambda t, a: a - a.tanh(),
    "softsign": lambda t, a: a / (a.abs() + 1),
    "threshold": lambda t, a, threshold, value: t.apply("where", a <= threshold, value, a),
    "hardtanh": lambda t, a, min_val=-1.0, max_val=1.0: _clamp(t, a, min_val, max_val),
    "relu6": lambda t, a: _clamp(t, a, 0, 6),
    "hardsigmoid": lambda t, a: t.apply("div", _clamp(t, a + 3, 0, 6), 6),
    "hardswish": lambda t, a: a * _clamp(t, a + 3, 0, 6) / 6,
}
ALIASES = {
    "absolute": "abs",
    "bitwise_and": "and",
    "bitwise_not": "invert",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "clip": "clamp",
    "contiguous": "pos",
    "detach": "pos",
    "divide": "div",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "positive": "pos",
    "special_erf": "erf",
    "special_exp2": "exp2",
    "special_expit": "sigmoid",
    "special_expm1": "expm1",
    "special_log1p": "log1p",
    "subtract": "sub",
    "true_divide": "div",
    "truediv": "div",
    "type": "to",
    "type_as": "to",
}


def trace_function(function: Callable[..., Any], operands: Sequence[Any]) -> tuple[Program, tuple[Any, ...]]:
    """The program of `function(h, *operands)`, and the tensors that its operand leaves stand for.

    Anything with a `dtype` serves as a tensor here. Python numbers among the operands are passed as they are.
    """
    trace = Trace([item for item in operands if not isinstance(item, Real)])
    indices = iter(range(len(operands)))
    h = trace.emit((ACCUMULATOR, 0))
    result = function(h, *[item if isinstance(item, Real) else trace.operand(next(indices)) for item in operands])
    return trace.finish(result), tuple(trace.operands)

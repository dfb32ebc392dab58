"""A traced epilogue gives what the function itself gives on fp32 tensors, or an error that names what it cannot do."""

import math
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from warploom.gemm.program import PRIMITIVES, loads
from warploom.gemm.tracer import ALIASES, COMPOSITES, MAX_STEPS, Trace, Untranslatable, trace_function

INF, NAN = math.inf, math.nan
EDGES = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 0.25, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 3, 6, 21, -90, 90, 7e4, -1e9])
VALUES = torch.cat([EDGES, torch.randn(12, generator=torch.Generator().manual_seed(0)) * 2])
# h runs down the rows and every operand along the columns, so each pair of values meets.
H = VALUES[:, None].repeat(1, len(VALUES))
A = VALUES.clone()
MASK = torch.arange(len(VALUES)) % 3 == 0
CLOSED = VALUES.flip(0)  # read by closure
SCOPE = {"torch": torch, "F": F, "nn": nn, "np": np, "math": math, "c": CLOSED, "cm": CLOSED > 0, "inf": INF}


def function_of(expression):
    return eval(f"lambda h, a, m: {expression}", SCOPE)


def traced(function, *operands):
    program, tensors = trace_function(function, operands)
    return loads(program.dumps()).evaluate([H], tensors)


def assert_faithful(function, *operands):
    kept = [item.clone() if isinstance(item, torch.Tensor) else item for item in operands]
    widened = [item.float() if isinstance(item, torch.Tensor) and item.dtype != torch.bool else item for item in kept]
    expected = torch.as_tensor(function(H.clone(), *widened)).float().expand_as(H)
    torch.testing.assert_close(traced(function, *operands), expected, equal_nan=True)


def split(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


UNARY = split("""
    abs; absolute; neg; negative; sign; floor; ceil; round; trunc; sqrt; rsqrt; exp; exp2; expm1; log; log2; log1p; sin
    cos; erf; tanh; sigmoid; relu; square; reciprocal; logical_not; nan_to_num
""")
BINARY = split("""
    add; sub; subtract; mul; multiply; div; divide; true_divide; pow; lt; le; gt; ge; eq; ne; less; less_equal; greater
    greater_equal; not_equal; clamp_min; clamp_max
""")
OF_TENSORS = split("maximum; minimum; max; min; logical_and; logical_or; logical_xor")
ACTIVATIONS = split("relu; relu6; silu; mish; elu; celu; selu; leaky_relu; hardtanh; hardsigmoid; hardswish")
MODULES = split("""
    ReLU(); ReLU(True); ReLU6(); GELU(); GELU('tanh'); SiLU(); SiLU(True); Mish(); ELU(0.3); CELU(2.0); SELU(); Tanh()
    LeakyReLU(0.2, True); Hardtanh(-2, 3); Hardsigmoid(); Hardswish(); Sigmoid(); LogSigmoid(); Softsign(); Identity()
    Softplus(); Softplus(2, 5); Threshold(0.5, -7.0); Dropout().eval(); Dropout(0.0); Tanhshrink()
    Sequential(nn.ReLU(True), nn.Tanh())
""")
OPERATORS = split("+; -; *; /; **; <; <=; >; >=; ==; !=")
PAIRS = [("h", "a"), ("h", "2"), ("0.5", "h"), ("c", "h"), ("h", "c"), ("h", "np.float32(3)"), ("np.float64(2)", "h")]
EXPRESSIONS = [
    *(form.format(name) for name in UNARY for form in ("torch.{}(h)", "torch.{}(input=h)", "h.{}()", "h.{}_() + h")),
    *(form.format(name) for name in BINARY for form in ("torch.{}(h, a)", "h.{}(2)", "c.{}(h)", "h.{}_(a) + h")),
    *(form.format(name) for name in OF_TENSORS for form in ("torch.{}(h, a)", "h.{}(other=a)", "c.{}(h)")),
    *(form.format(name) for name in ACTIVATIONS for form in ("F.{}(h) + h", "F.{}(h, inplace=True) + h")),
    *(f"nn.{module}(h) + h" for module in MODULES),
    *(f"{left} {symbol} {right}" for symbol in OPERATORS for left, right in PAIRS),
    *(f"h ** {exponent}" for exponent in (0, 1, 3, -1, -2, 0.5, -0.5, 1.5, "np.float32(0.5)")),
    *(f"torch.special.{name}(h)" for name in ("erf", "expit", "exp2", "expm1", "log1p")),
    *split("""
        -h; +h; abs(h); torch.positive(h); h.isnan(); torch.isinf(h); h.isfinite(); h.nan_to_num(1.0, 2.0, neginf=0.0)
        torch.add(h, a, alpha=2); h.sub(other=a, alpha=-0.5); torch.rsub(h, a, alpha=3); torch.mul(input=h, other=a)
        torch.mul(other=a, input=h); torch.sub(other=h, input=a); h.div(a, rounding_mode=None); h.pow(exponent=2)
        torch.pow(2, h); torch.tanh(h, out=None); h.clamp(-1, 2); h.clamp(2, -1); h.clip(max=1); h.clamp_(min=0) + h
        torch.clamp(h, a, c); h.clamp(-inf, inf); torch.addcmul(h, a, c, value=0.5); c.addcmul(tensor1=h, tensor2=a)
        h.lerp(a, 0.25); h.lerp(a, 0.75); h.lerp(a, 1); torch.lerp(c, h, a.sigmoid()); h.masked_fill(m, -inf)
        h.masked_fill_(mask=m, value=2) + h; c.masked_fill(h > 0, 1.0); torch.where(m, h, a); torch.where(h > a, 1, 0.5)
        torch.where(condition=m, input=h, other=a); torch.where(cm, h, other=0); h.where(m, a); c.where(m, h)
        h.where(other=1.0, condition=m); c.where(condition=h > 0, other=a); c.where(cm, h)
        F.gelu(h, approximate='tanh'); F.softplus(h, beta=0.5); F.leaky_relu_(h, 0.3) + h; F.sigmoid(h); F.tanh(h)
        F.dropout(h, 0.1, training=False); torch.relu_(h) + h; F.logsigmoid(h)
        m & (h > 0); m | (h > 0); m ^ (h > 0); ~m; cm & (h > 0); cm | m; True & m; h * np.True_; m.bitwise_not()
        torch.bitwise_and(m, h > 0); m.bitwise_or(h > 0); m.bitwise_xor(h > 0); m + (h > 0); m * (h > 0) + m; m + 1
        m + True; m * h; 1 - m.float(); m / 2; m.float() + m; m ** 2 + m; m.square() + m; m.sign() + m; m.clone() + m
        m.add(h > 0, alpha=2); m.masked_fill(h > 0, 2); torch.where(h > 0, m, cm) + m; torch.maximum(m, h > 0) + m
        h.gt_(0) + m; h.bool() + m; m.to(h.dtype) + m; m.type_as(h) + m; cm.to(h) + m; m.type(torch.float32) + m
        h.half(); h.bfloat16().float() * 3; h.to(torch.float16); h.to(dtype=torch.bfloat16); h.type_as(c.half())
        h.float().relu_() + h; h.clone().relu_() + h; h.contiguous().relu_() + h; h.detach().relu_() + h
        a.clone().mul_(2) * h + a; torch.zeros_like(h); torch.ones_like(m) + m; torch.full_like(h, 2.5)
        torch.ones_like(a)
        h; a; m; c; 1.5; torch.tensor(2.0); (h * 2, a)[1]; h * torch.tensor(3); h * torch.tensor(True); h + c.exp()
        h * math.sqrt(2); h * np.int64(2); h + 1e39; h * -0.0; h + float('nan'); sum([h, a, c])
    """),
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_equals_the_function_itself(expression):
    assert_faithful(function_of(expression), A, MASK)


def test_the_expressions_reach_every_operation(monkeypatch):
    seen = set()

    def noting(method):
        def note(trace, name, /, *args, **kwargs):
            seen.add(name.strip("_"))
            return method(trace, name, *args, **kwargs)

        return note

    monkeypatch.setattr(Trace, "call", noting(Trace.call))
    monkeypatch.setattr(Trace, "apply", noting(Trace.apply))
    for expression in EXPRESSIONS:
        trace_function(function_of(expression), (A, MASK))
    assert not {*PRIMITIVES, *COMPOSITES, *ALIASES} - seen


@pytest.mark.parametrize("update", [operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow])
def test_augmented_assignment_changes_every_name_for_the_tensor(update):
    assert_faithful(lambda h, a: h.clone() + update(h, a) + h, A)


@pytest.mark.parametrize("update", [operator.iand, operator.ior, operator.ixor])
def test_augmented_assignment_of_masks(update):
    assert_faithful(lambda h, m: update(h > 0, m) + m, MASK)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16, torch.float64])
def test_operands_are_converted_to_fp32(dtype):
    assert_faithful(lambda h, a: torch.where(a > 3, h * a, a / 2 + a * a), torch.arange(len(VALUES)).to(dtype))


@pytest.mark.parametrize("number", [2, -0.5, True, np.float32(1.5), np.int32(3)], ids=repr)
def test_numbers_among_the_operands_arrive_as_numbers(number):
    assert_faithful(lambda h, k, a, j: h * k + a * math.exp(j) if k > 0 else a, number, A, number)


def test_arithmetic_after_a_cast_stays_fp32():
    torch.testing.assert_close(traced(lambda h: h.half() * 1e3), H.half().float() * 1e3, equal_nan=True, rtol=0, atol=0)


def test_a_closed_over_tensor_is_one_operand_however_often_it_is_read():
    _, tensors = trace_function(lambda h, a: sum(h * CLOSED + A for _ in range(10)), (A,))
    assert [id(tensor) for tensor in tensors] == [id(A), id(CLOSED)]


def test_a_host_scalar_is_a_number_unless_it_wants_a_gradient():
    program, tensors = trace_function(lambda h: h * torch.tensor(2.0), ())
    assert (program.numbers, tensors) == ((2.0,), ())
    learnt = torch.tensor(2.0, requires_grad=True)
    assert trace_function(lambda h: h * learnt, ())[1][0] is learnt


def test_new_numbers_keep_the_steps():
    first, second = (trace_function(lambda h, k: (h * k).clamp(-k, k), (k,))[0] for k in (1.0, 7.5))
    assert first.steps == second.steps
    assert first.numbers != second.numbers


REFUSED = dict(
    item.split(" -> ")
    for item in split("""
        h.sum() -> `sum`; h - h.mean(-1, keepdim=True) -> `mean`; torch.softmax(h, -1) -> `softmax`; h.max() -> `max`
        torch.max(h, 0) -> `max` over; h.min(dim=1) -> `min` over; h.cumsum(0) -> `cumsum`; h @ a -> `matmul`
        F.layer_norm(h, (32,)) -> `layer_norm`; F.glu(h) -> `glu`; torch.cat([h, h]) -> `cat`; h[0] -> `getitem`
        h[..., :4] -> `getitem`; h[m] -> `getitem`; c[h > 0] -> getitem; h.__setitem__(m, 0) -> `setitem`
        h.shape -> `shape`; h.size(0) -> `size`; len(h) -> `len`; h.T -> `T`; h.view(-1) -> `view`; h.item() -> `item`
        h if h > 0 else a -> `if`; max(h, 0) -> `max`; m and h -> `and`; 0 < h < 1 -> `and`; math.exp(h) -> math's
        math.floor(h) -> math's; float(h) -> Python number; int(h) -> Python number; round(h) -> Python number
        np.asarray(h) -> NumPy; h * np.ones(32) -> ndarray; h * 1j -> complex; h + None -> NoneType
        torch.rand_like(h) -> `rand_like`; torch.randn_like(h) -> `randn_like`; h.bernoulli() -> `bernoulli`
        F.dropout(h) -> `dropout`; nn.Dropout()(h) -> `dropout`; nn.RReLU()(h) -> `rrelu`; h.normal_() -> `normal_`
        torch.add(h, 1, out=h) -> `add` with out=; torch.exp(h, out=c) -> `exp` with out=; h // 2 -> `floordiv`
        h % 2 -> `mod`; h << 1 -> `lshift`; h.div(2, rounding_mode='floor') -> rounding_mode=; h.long() -> `long`
        h.round(decimals=1) -> decimals=; h.to(torch.int32) -> torch.int32; h.double() -> `double`; ~h -> `not`
        h & a -> `and` on numbers; torch.where(m) -> `where`; F.gelu(h, approximate='fast') -> 'fast'
        torch.zeros_like(h, dtype=torch.int8) -> dtype=; a.add_(h) -> on an operand; c.mul_(h) -> on an operand
        F.relu(a, inplace=True) -> on an operand; a.float().neg_() -> on an operand; m.bool().logical_not_() -> operand
        (h, a) -> not tuple; None -> not NoneType
    """)
)


@pytest.mark.parametrize("expression", REFUSED)
def test_what_cannot_be_translated_is_named(expression):
    with pytest.raises(Untranslatable, match="epilogue") as raised:
        trace_function(function_of(expression), (A, MASK))
    assert REFUSED[expression] in str(raised.value)
    torch.testing.assert_close(CLOSED, VALUES.flip(0), equal_nan=True, rtol=0, atol=0)


def test_a_value_kept_from_an_earlier_call_is_refused():
    kept = []

    def remembering(h):
        kept.append(h)
        return h + kept[0]

    trace_function(remembering, ())
    with pytest.raises(Untranslatable, match="earlier call"):
        trace_function(remembering, ())


def test_the_step_limit_is_exact_and_ends_an_endless_function():
    def negations(h, count):
        while count:
            h, count = -h, count - 1
        return h

    assert_faithful(negations, MAX_STEPS - 1)
    for count in MAX_STEPS, INF:
        with pytest.raises(Untranslatable, match=f"limit of {MAX_STEPS} steps"):
            trace_function(negations, (count,))

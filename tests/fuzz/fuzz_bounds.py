"""Interval arithmetic in fp64, which gives every element the range in which a correct result must lie.

Each step allows what fp32 may lose. Where the contract rounds, both ends of the range are rounded: rounding is
monotonic, so that is all that it can do, and most ranges close to a single value.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from oracle import ACTIVATIONS, stock_norm
from weights_oracle import ACTIVATIONS as EIGHT_BITS

STEP = 2.0**-21  # a few fp32 operations, or one approximate instruction
FUNCTION = 2.0**-20  # the error of an activation, both absolute and relative
UNDERFLOW = 2.0**-100  # fp32 may flush a term that a later scale would have brought back
STEEPEST = 1.13  # GELU's greatest slope, and more than any other activation's
FP8_SUMS = 2.0**-7  # 128 terms, each cut to 13 bits below the largest, which loses half of the last on average


@dataclass
class Ball:
    """`value`, give or take `radius`. A value that is not finite demands a result that is not."""

    value: torch.Tensor
    radius: torch.Tensor
    free: torch.Tensor  # where the contract says nothing

    @staticmethod
    def of(value, radius=None):
        if isinstance(value, Ball):
            return value
        value = torch.as_tensor(value, dtype=torch.float64)
        return Ball(value, torch.zeros_like(value) if radius is None else radius, torch.zeros_like(value, dtype=bool))

    @staticmethod
    def between(low, high, free):
        low, high = low.double(), high.double()
        return Ball((low + high) / 2, (high - low) / 2, free)

    def ends(self):
        return self.value - self.radius, self.value + self.radius

    def map(self, rearrange):
        return Ball(*map(rearrange, (self.value, self.radius, self.free)))

    def __getitem__(self, index):
        return self.map(lambda part: part[index])

    def zero_unless(self, kept):
        return self.map(lambda part: part.masked_fill(~kept, 0))

    def unless(self, free):
        return Ball(self.value, self.radius, self.free | free)

    def _other(self, other):
        return Ball.of(other if isinstance(other, Ball | torch.Tensor) else torch.full_like(self.value, other))

    def __add__(self, other):
        other = self._other(other)
        radius = self.radius + other.radius + STEP * (self.value.abs() + other.value.abs())
        return Ball(self.value + other.value, radius, self.free | other.free)

    def __mul__(self, other):
        other = self._other(other)
        value = self.value * other.value
        radius = self.radius * (other.value.abs() + other.radius) + other.radius * self.value.abs()
        return Ball(value, radius + STEP * value.abs() + torch.finfo(torch.float32).tiny, self.free | other.free)

    def through(self, function, slope=1.0, error=FUNCTION):
        """PyTorch's own devices disagree on what some functions make of an infinity."""
        value = function(self.value)
        return Ball(value, slope * self.radius + error * (1 + value.abs()), self.free | self.value.isinf())

    def tanh(self):
        return self.through(torch.tanh)

    def sigmoid(self):
        return self.through(torch.sigmoid, 0.25)

    def clamp(self, low, high):
        return self.through(lambda h: h.clamp(low, high), error=0)

    def activated(self, name):
        return self.through(ACTIVATIONS[name], STEEPEST, FUNCTION * (name != "relu")) if name else self

    def rounded(self, dtype):
        """On the way to a result. One that overflows there is not specified."""
        ball = Ball.between(*(round_to(end, dtype) for end in self.ends()), self.free)
        return ball.unless(self.value.isfinite() & ~ball.value.isfinite())

    def quantised(self, scheme):
        """Each row in 8 bits, times its scale. A quotient at a tie may go either way."""
        if scheme not in EIGHT_BITS:
            return self
        dtype, largest = EIGHT_BITS[scheme]
        peaks = (self.value.abs() + sign * self.radius for sign in (-1, 1))
        scales = torch.stack([(peak.amax(-1, keepdim=True) / largest).clamp(min=2.0**-126) for peak in peaks])
        quotients = torch.stack(self.ends())[:, None] / scales
        low, high = quotients.amin((0, 1)), quotients.amax((0, 1))
        low, high = (
            round_to((end + sign * STEP * end.abs()).clamp(-largest, largest), dtype).double() * scales
            for sign, end in ((-1, low), (1, high))
        )
        spoilt = ~self.value.isfinite().all(-1, keepdim=True)
        return Ball.between(low.amin(0).masked_fill(spoilt, math.nan), high.amax(0), self.free)


def round_to(value, dtype):
    if not dtype.is_floating_point:
        value = value.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return value.float().to(dtype)


def magnitude(value, dtype):
    """As the tensor cores align it, which is by its exponent: a subnormal counts as the least normal number."""
    return torch.where(value == 0, 0, value.abs().clamp(min=torch.finfo(dtype).tiny if dtype.is_floating_point else 0))


def summing(terms):
    """What a sum may lose, as a share of its terms' magnitudes. The tensor cores truncate, so each costs an ulp."""
    return (terms + 32) * 2.0**-23


def product(x, weight, dtype, depth, multiply=F.linear, *, scheme=None, fast=False):
    """Of any `multiply` that sums `depth` products of x and the weight."""
    free = isinstance(x, Ball) and x.free.any(-1, keepdim=True)
    x, weight = Ball.of(x).quantised(scheme), weight.double()
    loss = summing(depth) + (scheme == "fp8") * FP8_SUMS * (max(1, depth / 128) ** 0.5 if fast else 1)
    radius = multiply(x.radius + loss * (magnitude(x.value, dtype) + x.radius), magnitude(weight, dtype))
    return Ball.of(multiply(x.value, weight), radius + UNDERFLOW).unless(free)


def normalised(x, norm):
    """Before it is rounded. The mean errs by a share of the largest value, and the variance as a sum does."""
    x, kind = x.double(), "layer" if norm._centre else "rms"
    value = stock_norm(x, kind, norm.weight, norm.bias, norm.eps, norm.offset, torch.float64)
    if not norm._centre:  # beside an infinity the formula gives zeros, as on the CPU, where CUDA's rms_norm gives NaN
        value = value.where(~(x.isfinite() & (x.square().sum(-1, keepdim=True) == math.inf)), 0)
    bare = value if norm.bias is None else value - norm.bias
    radius = summing(x.shape[-1]) * bare.abs() + STEP * value.abs() + UNDERFLOW
    if norm._centre:
        slip = 2 * STEP * x.abs().amax(-1, keepdim=True) * (x.var(-1, correction=0, keepdim=True) + norm.eps).rsqrt()
        radius = radius + slip * (1 if norm.weight is None else norm.weight.abs()) + slip**2 * bare.abs()
    return Ball.of(value, radius)


def judge(got, ball):
    """Which elements are wrong, and which could not be judged."""
    low, high = (round_to(end, got.dtype).double() for end in ball.ends())
    got, finite = got.double(), ball.value.isfinite()
    free = ball.free | (finite & ~ball.radius.isfinite())
    return ~(free | torch.where(finite, (low <= got) & (got <= high), ~got.isfinite())), free

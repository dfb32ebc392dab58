"""A case: one draw of an operator's options, sizes and parameters, and several calls of it on fresh values.

A seed `run.recipe.case` decides all of it. A recipe fixes whatever chooses a kernel, and its cases vary the rest.
"""

import contextlib
import math
import random

import torch
from fuzz_bounds import Ball, judge
from fuzz_memory import LAYOUTS, Memory

import warploom as wl
from warploom.runtime.plan import dry_run
from warploom.runtime.target import H100

HALF, BF, FLOAT = torch.float16, torch.bfloat16, torch.float32
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
SPECIALS = (math.nan, math.inf, -math.inf)
FLAVOURS = ("plain", "plain", "offset", "whole", "by call", "by row", "by row", "by element")
SMALL_CALLS, LARGE_CALLS, LARGE_SHARE = 8, 2, 0.12


def is_large(run, recipe):
    """Whether its cases are past one wave of tiles."""
    return random.Random(f"{run}.{recipe}").random() < LARGE_SHARE


def calls_of(run, recipe):
    return LARGE_CALLS if is_large(run, recipe) else SMALL_CALLS


class Case:
    def __init__(self, run, recipe, index, device, kernels=None):
        """kernels: a set that gathers what the calls would need on an H100, if they run on the CPU."""
        self.recipe, self.seed, self.device, self.kernels = (
            f"{run}.{recipe}",
            f"{run}.{recipe}.{index}",
            device,
            kernels,
        )
        self.large, self.calls = is_large(run, recipe), calls_of(run, recipe)
        self.random, self.memory = random.Random(self.seed), Memory(device)
        self.drawn, self.made, self.checks, self.problems, self.elements, self.unjudged = {}, {}, [], [], 0, 0
        torch.manual_seed(self.random.getrandbits(63))
        self.dtype = self.option("dtype", HALF, BF)

    def note(self, name, value):
        self.drawn[name] = value
        return value

    def _fixed(self, name, kind):
        """Draws of one name but different kinds must not follow one another."""
        return random.Random(f"{self.recipe} {name} {kind}")

    def option(self, name, *choices):
        """The same throughout the recipe."""
        return self.note(name, self._fixed(name, len(choices)).choice(choices))

    def chance(self, name, share=0.5):
        return self.note(name, self._fixed(name, "chance").random() < share)

    def vary(self, name, *choices):
        return self.note(name, self.random.choice(choices))

    def size(self, name, low, high, grain=1):
        """The recipe has a ceiling, and is either always a multiple of `grain` or never. Cases stay near enough to the
        ceiling to need few tilings."""
        fixed = self._fixed(name, "size")
        top, ragged = round(low * (high / low) ** fixed.random() ** 0.6), fixed.random() < 0.25
        size = self.random.randint(max(low, min(top, 2), top - top // (16 if self.large else 2)), top)
        return self.note(name, size + (size % grain == 0) if ragged and grain > 1 else size + -size % grain)

    def index_dtype(self, name):
        return self.option(f"{name} dtype", torch.int32, torch.int64)

    def normal(self, *shape):
        return torch.randn(shape, device=self.device)

    def values(self, name, shape, dtype=None, *, scale=1.0, huge=None, specials=()):
        """Normal values, of which some calls, rows or elements are huge, tiny, subnormal or zero."""
        dtype = dtype or self.dtype
        if not dtype.is_floating_point:
            return torch.randint(
                torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype, device=self.device
            )
        values, flavour, limits = self.normal(*shape), self.vary(f"{name} values", *FLAVOURS), torch.finfo(dtype)
        values = (values + 6 if flavour == "offset" else (2 * values).round() if flavour == "whole" else values) * scale
        if flavour.startswith("by"):
            axes, share = {"by call": (1, 0.2), "by row": (len(shape) - 1, 0.1), "by element": (len(shape), 0.02)}[
                flavour
            ]
            lots, reach = (
                torch.rand(*shape[:axes], *[1] * (len(shape) - axes), device=self.device),
                2.0 ** (14 if dtype is HALF else 40),
            )
            for lot, factor in enumerate((min(reach, huge or reach), 1 / reach, limits.tiny / 16, 0)):
                values = torch.where((lots / share).floor() == lot, values * factor, values)
        values = values.clamp(limits.min, limits.max)
        if specials and self.vary(f"{name} specials", False, False, True):
            lots = (torch.rand(shape, device=self.device) * 4 * max(4, math.prod(shape[1:]))).floor()
            for lot, special in enumerate(specials):
                values.masked_fill_(lots == lot, special)
        return values.to(dtype)

    def place(self, name, values, layouts=LAYOUTS, **how):
        """`values` has one tensor for each call."""
        values, layout = values.to(self.device, non_blocking=True), self.option(name, *layouts)
        placed = self.memory.place(name, values, layout, self.random.randint(1, 3), **how)
        self.note(name, f"{str(values.dtype)[6:]}{list(values.shape[1:])} {layout} {list(placed.stride()[1:])}")
        return placed

    def fresh(self, name, *shape, dtype=None, order=None, written=False, **kind):
        return self.place(name, self.values(name, (self.calls, *shape), dtype, **kind), order=order, written=written)

    def shared(self, name, values, *layouts, **how):
        """One tensor for all the calls."""
        return self.place(name, values[None], *layouts, **how)[0]

    def weight(self, name, *shape, depth, dtype=None, order=None):
        return self.shared(name, self.values(name, shape, dtype, scale=depth**-0.5, huge=16), order=order)

    def parameter(self, name, values, share=1.0):
        """In the case's dtype or fp32, or else None."""
        dtype = self.option(f"{name} dtype", self.dtype, self.dtype, FLOAT)
        return self.shared(name, values.to(dtype)) if self.chance(name, share) else None

    def norm(self, name, width):
        gain, eps = self.parameter(f"{name} gain", self.normal(width), 0.85), self.vary(f"{name} eps", 1e-6, 1e-5, 0.25)
        if self.option(name, "rms", "rms", "layer") == "rms":
            return wl.Norm.rms(gain, eps, offset=self.vary(f"{name} offset", 0.0, 1.0))
        return wl.Norm.layer(gain, self.parameter(f"{name} bias", self.normal(width), 0.7), eps)

    def run(self, operator, call, calls=None):
        """The results of `call(index)`, made in guarded memory."""
        results = []
        with self.memory.standing_in():
            for index in range(calls or self.calls):
                before, collecting = wl.stats(), self.kernels is not None and index == 0
                with dry_run(H100, every_size=False) if collecting else contextlib.nullcontext() as kernels:
                    results.append(call(index))
                if collecting:
                    self.kernels |= kernels
                    self.demand(kernels, f"{operator} would have no kernel")
                after, self.made[operator] = wl.stats(), self.made.get(operator, 0) + 1
                self.demand(after.fallbacks == before.fallbacks, f"{operator} fell back")
                self.demand(self.device == "cpu" or after.launches > before.launches, f"{operator} launched no kernel")
        return results

    def demand(self, holds, problem):
        if not holds and problem not in self.problems:
            self.problems.append(problem)

    def expect(self, name, got, ball, dtype=None):
        """`got` has each call's result. A tensor in place of a ball must be matched exactly."""
        got, ball = got if isinstance(got, torch.Tensor) else torch.stack(got), Ball.of(ball)
        if (got.shape, got.dtype) != (ball.value.shape, dtype or self.dtype):
            return self.demand(
                False, f"{name} is {got.dtype}{list(got.shape)}, not {dtype or self.dtype}{list(ball.value.shape)}"
            )
        wrong, free = judge(got, ball)
        self.elements += got.numel()
        self.checks.append((lambda: _worst(name, got, ball, wrong), wrong.any(), free.sum()))

    def verdict(self):
        """All that went wrong, for one wait on the device."""
        flags = [*self.memory.faults(), *((describe, flag) for describe, flag, _ in self.checks)]
        unjudged = sum((count for *_, count in self.checks), torch.zeros((), dtype=torch.int64, device=self.device))
        *raised, self.unjudged = torch.cat((torch.stack([flag for _, flag in flags]).long(), unjudged[None])).tolist()
        return self.problems + [
            text() if callable(text) else text for (text, _), up in zip(flags, raised, strict=True) if up
        ]

    def describe(self):
        shown = ((name, value) for name, value in self.drawn.items() if not name.endswith(" dtype"))
        return ", ".join(f"{name}={value}" for name, value in shown if value is not None and value is not False)


def _worst(name, got, ball, wrong):
    places, radius = wrong.nonzero(), ball.radius.expand(got.shape)
    error = (got.double() - ball.value).abs()
    at = tuple(places[(error / (radius + ball.value.abs() * 2**-11))[wrong].nan_to_num(math.inf).argmax()].tolist())
    return (
        f"{name}{list(got.shape)}: {len(places)} wrong ({int(got[wrong].isnan().sum())} NaN) "
        f"from {places.amin(0).tolist()} to {places.amax(0).tolist()}; "
        f"at {list(at)} got {got[at].item():.7g} for {ball.value[at]:.7g}, "
        f"an error of {error[at]:.3g} against {radius[at]:.3g} and one rounding"
    )

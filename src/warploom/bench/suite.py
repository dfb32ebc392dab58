"""What a benchmark suite is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import NamedTuple

import torch

from warploom.bench import SUITES, Refusal
from warploom.bench.record import Method
from warploom.bench.timing import Function

Shape = tuple[int, ...]


class Random(NamedTuple):
    """Makes normally distributed operands."""

    dtype: torch.dtype
    device: str

    def __call__(self, *shape: int, std: float = 1.0, mean: float = 0.0) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device).normal_(mean, std)


@dataclass(frozen=True)
class Case:
    inputs: Callable[[], tuple[torch.Tensor, ...]]  # a new set each time
    ours: Function
    peers: Mapping[str, Function]
    flops: int
    elements: int  # that any implementation must read or write
    stock: Function | None = None  # defines the result, and must take fp32 too; by default the first peer


class Variant(NamedTuple):
    build: Callable[..., Case]  # from a Random and the shape's sizes
    shapes: Sequence[Shape]


@dataclass(frozen=True)
class Suite:
    axes: str  # such as "MxNxK"
    variants: Mapping[str, Variant]
    method: Method = "graph"

    def fits(self, shape: Shape) -> bool:
        return len(shape) == len(self.axes.split("x"))


class Entry(NamedTuple):
    """A variant of a suite, at one shape."""

    suite: str
    variant: str
    shape: Shape
    method: Method
    build: Callable[..., Case]


def inductor(function: Function) -> Function:
    return torch.compile(function, dynamic=False, fullgraph=True)


def select(names: Sequence[str], shapes: Sequence[Shape]) -> list[Entry]:
    """The cases of the named suites, or of all: on the given shapes that fit each, or else on its standard ones."""
    suites: dict[str, Suite] = {
        name: resolve_name(f"warploom.bench.suites.{SUITES[name]}:{name.upper()}") for name in names or sorted(SUITES)
    }
    takes = ", ".join(f"{name} takes {suite.axes}" for name, suite in suites.items())
    for shape in shapes:
        if not any(suite.fits(shape) for suite in suites.values()):
            raise Refusal(f"--shape {'x'.join(map(str, shape))} fits no chosen suite: {takes}")
    for name in names:
        if shapes and not any(map(suites[name].fits, shapes)):
            raise Refusal(f"no --shape fits {name}, which takes {suites[name].axes}")
    return [
        Entry(name, label, shape, suite.method, variant.build)
        for name, suite in suites.items()
        for label, variant in suite.variants.items()
        for shape in dict.fromkeys(shapes or variant.shapes)
        if suite.fits(shape)
    ]

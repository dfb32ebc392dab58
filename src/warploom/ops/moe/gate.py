"""How an expert's two first products become the input of its second."""

from dataclasses import dataclass

import torch

from warploom.gemm.program import ACCUMULATOR, NUMBER, Program
from warploom.gemm.tracer import Trace
from warploom.ops.fields import Runtime
from warploom.runtime import checks

_ALPHA, _LIMIT, _OFFSET = range(3)  # among a call's numbers


@dataclass(unsafe_hash=True)
class Gate:
    """Those options of `wl.moe`. Its numbers must be a call's first."""

    activation: str
    alpha: Runtime[float | None] = None
    limit: Runtime[float | None] = None
    up_offset: Runtime[float | None] = None
    interleaved: bool = False

    def __post_init__(self) -> None:
        """The numbers' values are no part of a plan, so they are checked on every call."""
        for name, number in ("alpha", self.alpha), ("limit", self.limit):
            if number is not None:
                checks.check_number(name, number)
                if not number > 0:
                    raise ValueError(f"{name} is {number}, but must be above 0")

    def check(self) -> None:
        checks.choice("activation", self.activation, checks.ACTIVATIONS)
        checks.check_flag("interleaved", self.interleaved)
        if self.up_offset is not None:
            checks.check_number("up_offset", self.up_offset)

    def program(self) -> Program:
        """Of two sums: the gate, and then the other half."""
        trace = Trace()
        gate, up = trace.emit((ACCUMULATOR, 0)), trace.emit((ACCUMULATOR, 1))
        if self.limit is not None:
            limit = trace.emit((NUMBER, _LIMIT))
            gate, up = trace.apply("minimum", gate, limit), trace.apply("minimum", up, limit)
            up = trace.apply("maximum", up, trace.apply("neg", limit))
        if self.up_offset is not None:
            up = trace.apply("add", up, trace.emit((NUMBER, _OFFSET)))
        if self.alpha is None:
            gate = trace.apply(self.activation, gate)
        else:
            alpha = trace.emit((NUMBER, _ALPHA))
            gate = trace.apply("div", trace.apply(self.activation, trace.apply("mul", gate, alpha)), alpha)
        program, numbers = trace.finish(trace.apply("mul", gate, up)), (self.alpha, self.limit, self.up_offset)
        return program if numbers == (None,) * 3 else program._replace(numbers=tuple(each or 0.0 for each in numbers))

    def __call__(self, sums: torch.Tensor) -> torch.Tensor:
        """The reference."""
        halves = (sums[..., ::2], sums[..., 1::2]) if self.interleaved else sums.tensor_split(2, -1)
        return self.program().evaluate(halves, ())

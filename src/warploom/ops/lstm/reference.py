"""A layer's recurrence in plain PyTorch."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch.nn.functional as F
from torch import Tensor

from warploom.runtime.precision import exact_dtype


def steps_of(counts: Sequence[int], direction: int) -> Iterator[tuple[int, int]]:
    """Each step's first row and number of sequences, in the order in which a direction takes them."""
    steps = list(zip(accumulate(counts, initial=0), counts, strict=False))
    return reversed(steps) if direction else iter(steps)


def recur(
    gates: Tensor, h: Tensor, c: Tensor, parameters: Sequence[tuple[Tensor, Tensor | None]], counts: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """As in the kernels, h is rounded at each step and c only at the end.

    gates: the input's share, [..., directions * 4 * hidden], whose rows hold `counts` sequences for each time in turn.
    h, c: [directions, batch, hidden], which are overwritten.
    parameters: the recurrent weight and bias of each direction.
    """
    exact, (directions, _, hidden) = exact_dtype(gates.dtype), h.shape
    inputs, out = gates.reshape(-1, directions, 4 * hidden), gates.new_empty(sum(counts), directions, hidden)
    for direction, (weight, bias) in enumerate(parameters):
        weight, bias = weight.to(exact), None if bias is None else bias.to(exact)
        for first, count in steps_of(counts, direction):
            rows, state = (slice(first, first + count), direction), (direction, slice(count))
            i, f, g, o = (F.linear(h[state].to(exact), weight, bias) + inputs[rows]).chunk(4, -1)
            c[state] = f.sigmoid() * c[state] + i.sigmoid() * g.tanh()
            out[rows] = h[state] = (o.sigmoid() * c[state].tanh()).to(gates.dtype)
    return out.view(*gates.shape[:-1], directions * hidden), h, c.to(gates.dtype)

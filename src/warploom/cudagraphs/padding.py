"""Whether a bucket's padding shows in a function's results, which are compared bit for bit.

Two paddings of one size show whether its values are read. The call without any shows whether its size is.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.cudagraphs.arguments import BATCH, LENGTH, Pattern, Results, Sizes, Template, corner
from warploom.cudagraphs.trial_modes import Probe, StandIns

_LOUD = 8  # the second padding's floats, as a multiple of the made-up arguments'


class Padding(NamedTuple):
    """Of a bucket where it does not show."""

    shortest: int  # the least length for which that is known
    patterns: list[Pattern]  # of the results


class _Shows(Exception):
    """The function gives another answer, or none, once its arguments are padded."""


class _Run(NamedTuple):
    results: Results
    values: list[Tensor]  # those, and the floats that were turned into integers on the way; then again with stand-ins


def _alike(a: _Run, b: _Run, plain: _Run) -> bool:
    """Within the part that `plain`, the run without padding, has."""
    axes = [[value.dim() for value in run.values] for run in (a, b, plain)]
    if not (a.results.outline == b.results.outline and axes[0] == axes[1] == axes[2]):
        return False
    parts = [(corner(x, p.shape), corner(y, p.shape)) for x, y, p in zip(a.values, b.values, plain.values, strict=True)]
    return all(x.shape == y.shape and x.dtype == y.dtype and _equal(x, y) for x, y in parts)


def _equal(a: Tensor, b: Tensor) -> bool:
    return bool(((a == b) | ((a != a) & (b != b))).all())


class Trials:
    """Their values are mostly made up, since a caller's may be zeros, or never be negative until later."""

    def __init__(self, call: Callable[[Sequence[Tensor]], Results], template: Template, bucket: Sizes) -> None:
        self._call, self._template, self._bucket = call, template, bucket
        self._padded = {at for at, pattern in enumerate(template.patterns) if BATCH in pattern or LENGTH in pattern}
        self._mask: int | None = None  # the argument whose zeros hide the other arguments' padding
        self._shapes: dict[Sizes, list[Pattern]] = {}
        self._seeds: dict[int, int] = {}
        self._generator = torch.Generator(template.device).manual_seed(0)

    def verdict(self, least: Sizes, tensors: Sequence[Tensor], sizes: Sizes) -> Padding | None:
        """None if it shows. least: the smallest sizes that the bucket serves. tensors, sizes: of a real call."""
        batch, length = self._bucket
        try:
            shortest = self._shortest(least)
            self._compare(least._replace(length=shortest), 1)
            for near in Sizes(batch - 1, length), Sizes(batch, length - 1):
                if near.batch >= least.batch and near.length >= shortest:
                    self._compare(near, -1)
            own = Sizes(*map(min, sizes, self._bucket))
            if own.batch >= least.batch and own.length >= shortest and own != self._bucket:
                pairs = zip(tensors, self._template.patterns, strict=True)
                self._compare(own, 1, [corner(tensor, own.fill(pattern)) for tensor, pattern in pairs])
            padding = Padding(shortest, self._patterns())
        except _Shows:
            return None
        with contextlib.suppress(_Shows):
            if least.length == 1 < shortest:
                self._compare(least, 1)
                return Padding(1, self._patterns())
        return padding

    def _run(self, tensors: Sequence[Tensor], sign: int, steady: bool = False) -> _Run:
        """First with the outside tensors as they are, so that no cache of the function's is filled from stand-ins."""
        copies, results = [tensor.clone() for tensor in tensors], None
        try:
            with Probe(steady) as probe:
                results = self._call(copies)
            with Probe(steady) as other, StandIns(probe.storages, self._template.device, self._seeds, sign > 0):
                others = self._call(tensors)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) and not (steady or results):  # the graph would not fit either
                raise
            raise _Shows from error
        return _Run(results, results.tensors + probe.deciding + others.tensors + other.deciding)

    def _made_up(self, sizes: Sizes, sign: int, loud: bool = False) -> list[Tensor]:
        """Integers are 1, or 2 in the second padding, which mean something as masks and as indices."""
        tensors = self._template.padded(sizes)
        for tensor in tensors:
            if tensor.is_floating_point() or tensor.is_complex():
                noise = torch.rand(tensor.shape, generator=self._generator, device=tensor.device, dtype=torch.float32)
                tensor.copy_(sign * (_LOUD * (1 + noise) if loud else noise))
            else:
                tensor.fill_(1 + loud)
        return tensors

    def _shortest(self, least: Sizes) -> int:
        """No shorter than any window of the function's. 1 is tried apart, since squeeze() changes axes there."""
        length = min(max(least.length, 2), self._bucket.length)
        while length < self._bucket.length:
            try:
                self._run(self._made_up(least._replace(length=length), 1), 1)
                break
            except _Shows:
                length = min(2 * length, self._bucket.length)
        return length

    def _compare(self, sizes: Sizes, sign: int, given: Sequence[Tensor] = ()) -> None:
        real, loud = given or self._made_up(sizes, sign), self._made_up(self._bucket, sign, loud=True)

        def unpadded(steady: bool = False) -> _Run:
            return self._run(self._template.padded(sizes, real), sign, steady)

        def padded(filled: Iterable[int] = (), steady: bool = False) -> _Run:
            tensors = self._template.padded(self._bucket, real)
            for at in filled:
                corner(tensors[at].copy_(loud[at]), real[at].shape).copy_(real[at])
            return self._run(tensors, sign, steady)

        def hides(at: int) -> bool:
            """The other arguments' padding shows only where this one's is not zero."""
            hidden = not real[at].is_floating_point() and _alike(zeros, padded(self._padded - {at}), plain)
            return hidden and not _alike(padded([at]), padded(self._padded), plain)

        zeros, plain = padded(), unpadded()  # in this order, a table that grows is the same for both
        self._shapes |= {sizes: plain.results.shapes, self._bucket: zeros.results.shapes}
        if not _alike(zeros, padded(self._padded - {self._mask}), plain):
            self._mask = next(filter(hides, sorted(self._padded)), None) if self._mask is None else None
            if self._mask is None:
                raise _Shows
        if not (_alike(plain, zeros, plain) or _alike(steady := unpadded(True), padded(steady=True), steady)):
            raise _Shows

    def _patterns(self) -> list[Pattern]:
        """Each axis of a result must be fixed, or be the batch or the length."""
        batches, lengths = zip(*self._shapes, strict=True)

        def axis(seen: tuple[int | str, ...]) -> int | str:
            if len(set(seen)) == 1:
                return seen[0]
            if seen not in (batches, lengths):
                raise _Shows
            return BATCH if seen == batches else LENGTH

        return [tuple(map(axis, zip(*shapes, strict=True))) for shapes in zip(*self._shapes.values(), strict=True)]

"""Calls that differ only in batch and length, and their graphs: one for each bucket."""

import gc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.integrations.graphed.arguments import LENGTH, ROWS, Pattern, Sizes, Template
from warploom.integrations.graphed.lane import Lane
from warploom.integrations.graphed.results import Results, distance, mark_axis
from warploom.integrations.graphed.watch import Watch

_TELLING = 0.25  # of an axis: padding that shows whether the function sees any


class Unpaddable(Exception):
    """The function gives another answer, or none, once its arguments are padded."""


class Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]  # all zero between calls
    results: Results
    patterns: list[Pattern]  # of the results


def _refusal(cause: str) -> RuntimeError:
    return RuntimeError(f"graphed cannot capture the function: {cause}")


class Kind:
    def __init__(self, function: Callable[..., Any], template: Template, lane: Lane) -> None:
        self.function, self.template, self.lane = function, template, lane
        self.graphs: dict[Sizes, Graph] = {}
        self.compared = [0.0] * 3  # the most padding of each sort that was seen to change nothing
        self.plain = False  # whether some did change something
        self.watch = Watch()
        self.kept: set[Any] = set()  # the storages that its graphs read

    def _run(self, tensors: Sequence[Tensor]) -> Results:
        args, kwargs = self.template.arguments(tensors)
        return Results(self.function(*args, **kwargs))

    def _try(self, sizes: Sizes, tensors: Sequence[Tensor] = ()) -> Results:
        try:
            with torch.compiler.set_stance("force_eager"):  # no compile for a size that is only a probe
                return self._run(self.template.padded(sizes, tensors))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            shapes = ", ".join(str(list(sizes.fill(pattern))) for pattern in self.template.patterns)
            raise Unpaddable(f"with shapes {shapes} it raises {error!r}") from error

    def inspect(self, tensors: Sequence[Tensor], sizes: Sizes) -> None:
        """Run a real call on copies. The function's own errors pass through, and whatever it wrote is restored."""
        watch, copies = self.watch, self.template.padded(sizes, tensors)
        watch.made.update(copy.untyped_storage() for copy in copies)
        versions = [copy._version for copy in copies]
        try:
            with torch.compiler.set_stance("force_eager"), watch, watch.kernels():
                devices = {tensor.device for tensor in self._run(copies).tensors}
        finally:
            if watch.written:
                gc.collect()
            write = watch.undo()
        for index, copy in enumerate(copies):
            if copy._version != versions[index]:
                raise _refusal(f"it writes to its tensor argument {index}, of which a graph has only a copy")
        if write:
            raise _refusal(f"it writes to a tensor that it did not make ({write}), which padding would reach")
        if strays := devices - {copies[0].device}:
            raise _refusal(f"it returns a tensor on {strays.pop()}, but its arguments are on {copies[0].device}")
        if watch.transfer:
            raise _refusal(watch.transfer)

    def _untried(self, sizes: Sizes, bucket: Sizes) -> list[float] | None:
        """How much the bucket pads these sizes, if far more than was compared: a little may hide in rounding."""
        shares = [1 - size / full for size, full in zip(sizes, bucket, strict=True)]
        shares.append(float(sizes.length == 1 < bucket.length))  # where squeeze() changes a result's axes
        more = any(share > 2 * tried and tried < _TELLING for share, tried in zip(shares, self.compared, strict=True))
        return shares if more and min(shares) >= 0 else None

    def needs_work(self, sizes: Sizes, buckets: Sequence[Sizes]) -> bool:
        return any(bucket not in self.graphs or self._untried(sizes, bucket) for bucket in buckets)

    def compare(self, tensors: Sequence[Tensor], sizes: Sizes, bucket: Sizes, least: Sizes) -> None:
        """The function with and without padding, on the caller's values."""
        if not (shares := self._untried(sizes, bucket)):
            return
        plain, padded = self._try(sizes, tensors), self._try(bucket, tensors)
        if plain.shapes != [sizes.fill(pattern) for pattern in self.graphs[bucket].patterns]:
            if sizes.rows < least.rows or sizes.length < least.length:  # an example, which this bucket does not serve
                return
            raise Unpaddable(f"its results have shapes {plain.shapes}, which padding does not keep")
        change = distance(plain.tensors, padded.tensors)
        if change and change > 4 * distance(plain.tensors, self._try(sizes, tensors).tensors):  # unless it is random
            raise Unpaddable(f"padding with zeros changes a result by {change:.0%}")
        self.compared = list(map(max, self.compared, shares))

    def _patterns(self, bucket: Sizes, least: Sizes) -> list[Pattern]:
        """Probes are zeros, which are valid indices at any size."""
        full = self._try(bucket)
        patterns = list(full.shapes)
        if least.rows < bucket.rows:
            mark_axis(patterns, ROWS, full, bucket.rows, self._try(bucket._replace(rows=least.rows)), least.rows)
        length = max(least.length, min(2, bucket.length - 1))
        while length < bucket.length:
            try:
                short = self._try(bucket._replace(length=length))
            except Unpaddable:  # shorter than a window, perhaps
                if length == bucket.length - 1:
                    raise
                length = min(2 * length, bucket.length - 1)
            else:
                mark_axis(patterns, LENGTH, full, bucket.length, short, length)
                break
        return patterns

    def capture(self, bucket: Sizes, least: Sizes) -> None:
        """least: the smallest sizes that the bucket serves."""
        patterns, inputs = self._patterns(bucket, least), self.template.padded(bucket)
        owned = {tensor.untyped_storage() for tensor in inputs}

        def program() -> Results:
            results = self._run([tensor.detach() for tensor in inputs])  # it may reshape them in place
            results.tensors = [t.clone() if t.untyped_storage() in owned else t.detach() for t in results.tensors]
            for tensor in inputs:  # here it costs the host nothing, and the next call finds its padding made
                tensor.zero_()
            return results

        try:
            replay, results = self.lane.capture(program, inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise _refusal(self.watch.explain(error)) from error
        if results.shapes != [bucket.fill(pattern) for pattern in patterns]:
            raise _refusal("its results have other shapes during a capture than outside one")
        self.graphs[bucket] = Graph(replay, inputs, results, patterns)

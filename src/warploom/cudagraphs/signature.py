"""A call signature: the calls that differ only in batch and length."""

import gc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.cudagraphs.arguments import Given, Results, Sizes, Template, corner
from warploom.cudagraphs.inspection import Inspection, warn
from warploom.cudagraphs.padding import Padding, Trials
from warploom.cudagraphs.pool import OrderedPool
from warploom.cudagraphs.state import Guards, Modules, Unwatchable
from warploom.runtime.capture import Graph
from warploom.torch_private.dynamo import thread_stance
from warploom.torch_private.tensors import version

MAX_EXACT = 64  # graphs of one signature, for sizes whose padding shows
_ATTEMPTS = 2  # a function's first run at a size may fill a cache


class Captured(NamedTuple):
    graph: Graph[Results]
    inputs: list[Tensor]  # all zero between calls
    state: Guards | Modules
    read: list[Tensor]  # from outside


class Call(NamedTuple):
    """A graph's tensors, cut to one call's sizes."""

    pool: OrderedPool
    inputs: list[Tensor]
    replay: Callable[[], None]
    outputs: list[Tensor]
    captured: Captured


def _refusal(cause: str) -> RuntimeError:
    return RuntimeError(f"graphed cannot capture the function: {cause}")


class Signature:
    """It has a graph for each bucket, or for each size where padding shows."""

    def __init__(
        self, function: Callable[..., Any], template: Template, pool: OrderedPool, watched: Modules | None
    ) -> None:
        self.function, self.template, self.pool, self.watched = function, template, pool, watched
        self.graphs: dict[Sizes, Captured] = {}
        self.paddings: dict[Sizes, Padding | None] = {}  # by bucket, and None where it shows
        self._exact = 0  # how many of the graphs are no bucket's
        self.eager = False  # whether its calls run eagerly

    def _route(self, sizes: Sizes, bucket: Sizes) -> Sizes:
        """The sizes of the graph that serves a call."""
        padding = self.paddings.get(bucket)
        return bucket if padding and sizes.length >= padding.shortest else sizes

    def lacks_graph(self, sizes: Sizes, bucket: Sizes) -> bool:
        if self.eager or (sizes != bucket and bucket not in self.paddings):
            return not self.eager
        if (serving := self._route(sizes, bucket)) in self.graphs:
            return not self.graphs[serving].state.holds()
        return serving == bucket or self._has_room_for_exact()

    def call(self, sizes: Sizes, bucket: Sizes) -> Call | None:
        """None if no graph serves these sizes."""
        serving = self._route(sizes, bucket)
        if self.eager or not (captured := self.graphs.get(serving)):
            return None

        def cut(tensors: list[Tensor], patterns: list[Any]) -> list[Tensor]:
            with torch.inference_mode(False):
                return [corner(t, sizes.fill(pattern)) for t, pattern in zip(tensors, patterns, strict=True)]

        outputs, padding = captured.graph.result.tensors, None if serving == sizes else self.paddings[bucket]
        outputs = cut(outputs, padding.patterns) if padding else outputs
        return Call(self.pool, cut(captured.inputs, self.template.patterns), captured.graph.replay, outputs, captured)

    def serve(self, given: Given) -> None:
        """Capture the graph that serves a call, if it is within the limits."""
        if not (bucket := given.bucket()):
            return
        if given.sizes != bucket:
            self._try_padding(given, bucket)
        sizes = self._route(given.sizes, bucket)
        if sizes not in self.graphs and (sizes == bucket or self._has_room_for_exact()):
            self._add_graph(sizes, given.tensors)
            self._exact += sizes != bucket

    def warm_up(self, given: Given) -> None:
        """Capture every bucket. The largest is first, so that the others fit in its memory."""
        for bucket in given.buckets():
            if self._try_padding(given, bucket) and bucket not in self.graphs:
                self._add_graph(bucket, ())
        self.serve(given)

    def _has_room_for_exact(self) -> bool:
        if not (room := self._exact < MAX_EXACT):
            warn(
                f"has captured {MAX_EXACT} exact sizes, which is the limit, and runs new ones eagerly. "
                "Padding shows in the function's results: pad the arguments yourself, to a few sizes."
            )
        return room

    def _try_padding(self, given: Given, bucket: Sizes) -> Padding | None:
        if bucket not in self.paddings:
            trials = Trials(self._run_uncompiled, self.template, bucket)
            self.paddings[bucket] = trials.verdict(given.least(bucket), given.tensors, given.sizes)
        return self.paddings[bucket]

    def _run(self, tensors: Sequence[Tensor]) -> Results:
        args, kwargs = self.template.arguments(tensors)
        return Results(self.function(*args, **kwargs))

    def _run_uncompiled(self, tensors: Sequence[Tensor]) -> Results:
        with thread_stance("force_eager"):
            return self._run(tensors)

    def inspect(self, tensors: Sequence[Tensor], sizes: Sizes) -> tuple[Inspection, list[Any]]:
        """Run on copies. The function's own errors pass through, and whatever it wrote is restored.

        Returns what was seen, and the results' shapes.
        """
        seen, copies = Inspection(), self.template.padded(sizes, tensors)
        seen.made.update(copy.untyped_storage() for copy in copies)
        versions = list(map(version, copies))
        try:
            with seen, seen.kernels():
                results = self._run_uncompiled(copies)
            devices, shapes = {tensor.device for tensor in results.tensors}, results.shapes
            del results  # a kernel's result that was then written in place would pass for a tensor from outside
        finally:
            if seen.written:
                gc.collect()
            write = seen.undo()
        for index, copy in enumerate(copies):
            if version(copy) != versions[index]:
                raise _refusal(f"it writes to its tensor argument {index}, of which a graph has only a copy")
        if write:
            raise _refusal(f"it writes to a tensor that it did not make ({write}), which padding would reach")
        if strays := devices - {self.template.device}:
            raise _refusal(f"it returns a tensor on {strays.pop()}, but its arguments are on {self.template.device}")
        if seen.transfer:
            raise _refusal(seen.transfer)
        return seen, shapes

    def _add_graph(self, sizes: Sizes, tensors: Sequence[Tensor]) -> None:
        """tensors: a call's, to warm up with, or none for zeros."""
        for _ in range(_ATTEMPTS):
            seen, shapes = self.inspect(tensors, sizes)
            if not self.watched and seen.left_tensors():
                cause = "the function stores a tensor on every call, which a replay would not"
                continue
            captured = self._capture(self.template.padded(sizes, tensors), seen)
            if captured.graph.result.shapes != shapes:
                raise _refusal("its results have other shapes during a capture than outside one")
            if self.watched or captured.state.holds():
                self.graphs[sizes] = captured
                return
            cause = "the function reads a value that changes on every call, as a counter does"
        raise Unwatchable(cause)

    def _capture(self, inputs: list[Tensor], seen: Inspection) -> Captured:
        owned = {tensor.untyped_storage() for tensor in inputs}

        def program() -> Results:
            results = self._run([tensor.detach() for tensor in inputs])  # it may reshape them in place
            results.tensors = [t.clone() if t.untyped_storage() in owned else t.detach() for t in results.tensors]
            for tensor in inputs:  # here it costs the host nothing, and the next call finds its padding made
                tensor.zero_()
            return results

        args, kwargs = self.template.arguments(inputs)
        state = self.watched or Guards(self.function, args, kwargs, self.template.device)
        read = list({*seen.read.values(), *state.memory.tensors})
        try:
            graph = self.pool.capture(program, inputs, read)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise _refusal(seen.explain(error)) from error
        return Captured(graph, inputs, state, read)

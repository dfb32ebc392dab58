"""Calls that differ only in batch and length, and their graphs: one for each bucket, or size where padding shows."""

import gc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.cudagraphs.arguments import Sizes, Template
from warploom.cudagraphs.inspection import Watch
from warploom.cudagraphs.padding import Padding, Trials
from warploom.cudagraphs.pool import Lane
from warploom.cudagraphs.results import Results
from warploom.cudagraphs.state import Guards, Modules, Unwatchable
from warploom.runtime.capture import Graph
from warploom.torch_private.dynamo import own_stance

_ATTEMPTS = 2  # a function's first run at a size may fill a cache


class Captured(NamedTuple):
    graph: Graph[Results]
    inputs: list[Tensor]  # all zero between calls
    state: Guards | Modules
    read: list[Tensor]  # from outside


def _refusal(cause: str) -> RuntimeError:
    return RuntimeError(f"graphed cannot capture the function: {cause}")


class Kind:
    def __init__(self, function: Callable[..., Any], template: Template, lane: Lane, watched: Modules | None) -> None:
        self.function, self.template, self.lane, self.watched = function, template, lane, watched
        self.graphs: dict[Sizes, Captured] = {}
        self.paddings: dict[Sizes, Padding | None] = {}  # by bucket, and None where it shows
        self.exact = 0  # how many of the graphs are no bucket's
        self.plain = False  # whether its calls run eagerly

    def route(self, sizes: Sizes, bucket: Sizes) -> Sizes | None:
        """The sizes of the graph that serves a call, or None until its bucket's padding has been tried."""
        if sizes != bucket and bucket not in self.paddings:
            return None
        padding = self.paddings.get(bucket)
        return bucket if padding and sizes.length >= padding.shortest else sizes

    def _run(self, tensors: Sequence[Tensor]) -> Results:
        args, kwargs = self.template.arguments(tensors)
        return Results(self.function(*args, **kwargs))

    def _run_uncompiled(self, tensors: Sequence[Tensor]) -> Results:
        with own_stance("force_eager"):
            return self._run(tensors)

    def try_padding(self, bucket: Sizes, least: Sizes, tensors: Sequence[Tensor], sizes: Sizes) -> None:
        if bucket not in self.paddings:
            self.paddings[bucket] = Trials(self._run_uncompiled, self.template, bucket).verdict(least, tensors, sizes)

    def inspect(self, tensors: Sequence[Tensor], sizes: Sizes) -> tuple[Watch, list[Any]]:
        """Run on copies. The function's own errors pass through, and whatever it wrote is restored.

        Returns what was seen, and the results' shapes.
        """
        watch, copies = Watch(), self.template.padded(sizes, tensors)
        watch.made.update(copy.untyped_storage() for copy in copies)
        versions = [copy._version for copy in copies]
        try:
            with watch, watch.kernels():
                results = self._run_uncompiled(copies)
            devices, shapes = {tensor.device for tensor in results.tensors}, results.shapes
            del results  # a kernel's result that was then written in place would pass for a tensor from outside
        finally:
            if watch.written:
                gc.collect()
            write = watch.undo()
        for index, copy in enumerate(copies):
            if copy._version != versions[index]:
                raise _refusal(f"it writes to its tensor argument {index}, of which a graph has only a copy")
        if write:
            raise _refusal(f"it writes to a tensor that it did not make ({write}), which padding would reach")
        if strays := devices - {self.template.device}:
            raise _refusal(f"it returns a tensor on {strays.pop()}, but its arguments are on {self.template.device}")
        if watch.transfer:
            raise _refusal(watch.transfer)
        return watch, shapes

    def capture(self, sizes: Sizes, tensors: Sequence[Tensor]) -> None:
        """tensors: a call's, to warm up with, or none for zeros."""
        for _ in range(_ATTEMPTS):
            watch, shapes = self.inspect(tensors, sizes)
            if not self.watched and watch.left_tensors():
                cause = "the function stores a tensor on every call, which a replay would not"
                continue
            captured = self._capture(self.template.padded(sizes, tensors), watch)
            if captured.graph.result.shapes != shapes:
                raise _refusal("its results have other shapes during a capture than outside one")
            if self.watched or captured.state.holds():
                self.graphs[sizes] = captured
                return
            cause = "the function reads a value that changes on every call, as a counter does"
        raise Unwatchable(cause)

    def _capture(self, inputs: list[Tensor], watch: Watch) -> Captured:
        owned = {tensor.untyped_storage() for tensor in inputs}

        def program() -> Results:
            results = self._run([tensor.detach() for tensor in inputs])  # it may reshape them in place
            results.tensors = [t.clone() if t.untyped_storage() in owned else t.detach() for t in results.tensors]
            for tensor in inputs:  # here it costs the host nothing, and the next call finds its padding made
                tensor.zero_()
            return results

        args, kwargs = self.template.arguments(inputs)
        state = self.watched or Guards(self.function, args, kwargs, self.template.device)
        read = list({*watch.read.values(), *state.memory.tensors})
        try:
            graph = self.lane.capture(program, inputs, read)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise _refusal(watch.explain(error)) from error
        return Captured(graph, inputs, state, read)

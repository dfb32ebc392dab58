"""One call of an operator: what `@op` derives from its fields, and what its declaration says for itself."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from typing import Any, ClassVar, Self

import torch
from torch.fx import Node

from warploom.ops import library
from warploom.ops.aliasing import overlap
from warploom.ops.fallback import KERNEL_DTYPES
from warploom.ops.fields import Field
from warploom.runtime.arguments import Number
from warploom.runtime.compiler import Kernel
from warploom.runtime.launch import Runner
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Plan
from warploom.runtime.target import Target


class Call:
    """An operator defines `check`, `plan` and `reference`. The rest suit one whose result is like its first tensor."""

    # Set by `@op`.
    operator: ClassVar[str]  # as `wl.configure` and the fallback's warning name it
    overload: ClassVar[Any]  # the torch.library operator
    results: ClassVar[int]  # how many tensors it returns
    leaves: ClassVar[list[Field]]  # the fields, with each record's members in its place
    mutable: ClassVar[tuple[int, ...]]  # the slots of the tensors that it writes, if they are given
    tensors: ClassVar[Callable[[Any], tuple[Any, ...]]]  # by address slot. The first decides the device and dtype
    names: ClassVar[Callable[[Any], tuple[str, ...]]]  # what the caller calls each of them
    options: ClassVar[Callable[[Any], list[Any]]]  # the cache key, but for the tensors' layouts
    numbers: ClassVar[Callable[[Any], tuple[float, ...]]]  # by number slot
    flatten: ClassVar[Callable[[Any], tuple[Any, ...]]]  # to the arguments of `overload`
    unflatten: ClassVar[Callable[..., Any]]  # and back

    kernel_dtypes: ClassVar[tuple[torch.dtype, ...] | None] = KERNEL_DTYPES  # of the first tensor, or None for any

    def check(self) -> None:
        """Everything that follows from shapes, dtypes and devices. torch.compile traces through this."""

    def check_limits(self) -> None:
        """What can be asked only of real tensors."""

    def check_overlap(self, written: int, other: int) -> None:
        """Of the tensors in two slots, whose spans of memory meet."""
        if overlap(self.tensors()[written], self.tensors()[other]):
            raise ValueError(f"{self.names()[written]} is written, so it must not overlap {self.names()[other]}")

    def fallback_reason(self) -> str | None:
        """Why no kernel takes these shapes."""
        return None

    def repacked(self) -> Self:
        """This call, or one on copies of the tensors that the kernels cannot read as they lie."""
        return self

    def result(self) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and dtype of what a kernel's runner allocates. If that is empty, nothing is launched."""
        first = self.tensors()[0]
        return tuple(first.shape), first.dtype

    def strides(self) -> tuple[int, ...] | None:
        """The result's, unless it is contiguous."""
        return None

    def empty(self) -> Any:
        """All the results, unwritten. This is the operator's fake."""
        if not self.results:
            return None
        first, (shape, dtype), strides = self.tensors()[0], self.result(), self.strides()
        return first.new_empty_strided(shape, strides, dtype=dtype) if strides else first.new_empty(shape, dtype=dtype)

    def reference(self) -> Any:
        """The operator's meaning, in plain PyTorch."""
        raise NotImplementedError

    def plan(self, target: Target) -> Plan:
        """It may read only what the cache key holds: the options, and `layouts()`."""
        raise NotImplementedError

    def every_kernel(self, target: Target) -> Iterator[Kernel]:
        """Those that another batch or length could choose."""
        yield from ()

    def launch(self, runner: Runner, addresses: list[int]) -> Any:
        """All that a warm call does for itself. The runner allocates the result unless it is given one."""
        return runner.run(addresses, self.numbers(), None)

    def trace(self) -> Any:
        """Records the call in the graph that is being traced."""
        self.check()
        return self.node()

    def node(self) -> Any:
        """Calls `overload`, with no checks."""
        return library.in_graph(self.overload, self.tensors(), *self.flatten())

    @classmethod
    def from_node(cls, node: Node) -> Any:
        """The call that a graph's node makes, with nodes in place of its tensors."""
        return cls.unflatten(*node.args, **node.kwargs)

    def with_tensors(self, tensors: Iterable[Any]) -> Self:
        """A copy that has these in its slots."""
        call, rest = copy(self), iter(tensors)
        for record in {leaf.record.attribute for leaf in self.leaves if leaf.record}:
            setattr(call, record, copy(getattr(self, record)))
        for leaf in self.leaves:
            if leaf.is_tensor:
                owner = leaf.owner(call)
                value = leaf.refilled(getattr(owner, leaf.attribute, None), rest)
                if owner is not None:
                    vars(owner)[leaf.attribute] = value
        return call

    def layouts(self) -> Any:
        """A copy for planning, in which each tensor is a Layout and each runtime number a Number."""
        call = self.with_tensors(t if t is None else Layout.of(t, slot) for slot, t in enumerate(self.tensors()))
        slot = 0
        for leaf in self.leaves:
            if leaf.runtime and getattr(owner := leaf.owner(call), leaf.attribute, None) is not None:
                vars(owner)[leaf.attribute] = Number(slot)
            slot += len(leaf.kind.numbers(self)) if leaf.kind.numbers else leaf.runtime
        return call

    def result_layout(self) -> Layout:
        """In the slot after the tensors'."""
        dense = Layout.dense(len(self.tensors()), *self.result())
        return dense._replace(strides=self.strides() or dense.strides)

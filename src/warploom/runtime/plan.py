"""A plan: the launches that make up one call, as data that any machine can build, test and compile."""

import contextlib
import threading
from collections import UserList
from collections.abc import Iterator
from typing import NamedTuple

import torch

from warploom.runtime.arguments import Packed, Record, constant, declare
from warploom.runtime.compiler import Kernel
from warploom.runtime.integers import round_up
from warploom.runtime.layout import Layout
from warploom.runtime.target import Target

Constants = dict[str, bool | int | torch.dtype]


class Launch(NamedTuple):
    """Unless cooperative, a kernel is launched with PDL: it must wait_for_previous_kernel before touching memory."""

    kernel: Kernel
    arguments: Packed
    clusters: int
    threads: int
    shared_bytes: int = 0
    cluster_blocks: int = 1
    persistent: bool = False  # the blocks loop over the work, so the grid may shrink to what the GPU holds at once
    cooperative: bool = False
    pipeline: object = None  # the plan of its barriers, which trace and debug modes name them by


class Plan(NamedTuple):
    """The address slots are the call's tensors, then a fresh result if it needs one, then the scratch."""

    launches: tuple[Launch, ...]
    scratch_bytes: int = 0

    @property
    def kernels(self) -> Iterator[Kernel]:
        return (launch.kernel for launch in self.launches)


class Scratch:
    """Lays tensors out in a plan's scratch."""

    _ALIGNMENT = 128

    def __init__(self, slot: int) -> None:
        self.slot, self.nbytes = slot, 0

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
        layout = Layout.dense(self.slot, shape, dtype)._replace(offset=round_up(self.nbytes, self._ALIGNMENT))
        self.nbytes = layout.offset + layout.nbytes
        return layout


def assemble(name: str, header: str, constants: Constants, arguments: Record, *generated: str) -> tuple[Kernel, Packed]:
    """The kernel in `header`, behind the constants, argument struct and generated code that it is written against."""
    packed = Packed(arguments)
    lines = [
        '#include "include/absent.cuh"',
        *(constant(*item) for item in constants.items()),
        declare(arguments),
        f"static_assert(sizeof({arguments.type_name}) == {len(packed.data)});",
        *generated,
        f'#include "{header}"\n',
    ]
    return Kernel(name, "\n".join(lines)), packed


class DryRun(NamedTuple):
    target: Target
    every_size: bool
    kernels: set[Kernel]


class _DryRuns(threading.local, UserList[DryRun]):
    """Each thread has its own, since several may be making engines."""


dry_runs = _DryRuns()


@contextlib.contextmanager
def dry_run(target: Target, *, every_size: bool = True) -> Iterator[set[Kernel]]:
    """Collect the kernels that calls on CPU or meta tensors would need on `target`.

    every_size: also those that the same calls would need with any other number of rows.
    """
    dry_runs.append(DryRun(target, every_size, set()))
    try:
        yield dry_runs[-1].kernels
    finally:
        dry_runs.pop()

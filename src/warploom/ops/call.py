"""What operators' calls have in common, and the way from one to a kernel, a graph or the reference."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from warploom.ops import fallback, gradients, library
from warploom.ops.aliasing import check_distinct_elements, overlap, span
from warploom.runtime.compiler import Kernel
from warploom.runtime.launch import Runner, RunnerCache, signature
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Plan, dry_runs
from warploom.runtime.precision import without_autocast
from warploom.runtime.settings import settings
from warploom.runtime.target import Target, describe
from warploom.runtime.tracing import being_traced, intercepted

LONG = 1 << 18  # tokens, past which no other kernel is chosen
_remembered = RunnerCache()


class Call:
    """One call's arguments, in the order of its torch.library operator."""

    operator: ClassVar[str]  # as `wl.configure` and the fallback's warning name it
    names: ClassVar[tuple[str, ...]]  # what the caller calls each of `tensors()`
    kernel_dtypes: ClassVar[tuple[torch.dtype, ...]] = fallback.KERNEL_DTYPES  # of the first of them

    def tensors(self) -> tuple[Any, ...]:
        """In the order of the plan's address slots. The first decides the device and dtype."""
        raise NotImplementedError

    def written(self) -> tuple[int, ...]:
        """The slots of the tensors that the call changes."""
        return ()

    def options(self) -> list[Any]:
        """All but the tensors that a check or the plan depends on."""
        raise NotImplementedError

    def check(self) -> None:
        """Everything that follows from shapes, dtypes and devices. torch.compile traces through this."""
        raise NotImplementedError

    def check_limits(self) -> None:
        """What can be asked only of real tensors."""
        raise NotImplementedError

    def fallback_reason(self) -> str | None:
        """Why no kernel takes these shapes."""
        raise NotImplementedError

    def plan(self, layouts: list[Any], device: Target) -> Plan:
        raise NotImplementedError

    def other_sizes(self, layouts: list[Any]) -> Iterator[list[Any]]:
        """The layouts at enough other lengths to meet every kernel that a change of length could choose."""
        yield from ()

    def every_kernel(self, layouts: list[Any], device: Target) -> Iterator[Kernel]:
        """Those that a change of length could choose."""
        for sized in self.other_sizes(layouts):
            yield from self.plan(sized, device).kernels

    def result(self) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and dtype of what a kernel's runner allocates. If that is empty, nothing is launched."""
        first = self.tensors()[0]
        return tuple(first.shape), first.dtype

    def empty(self) -> Any:
        """The result, unwritten."""
        raise NotImplementedError

    def reference(self) -> Any:
        raise NotImplementedError

    def node(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """The torch.library operator and its arguments."""
        raise NotImplementedError

    def strides(self) -> tuple[int, ...] | None:
        """The result's, unless it is contiguous."""
        return None

    def launch(self, runner: Runner, addresses: list[int]) -> Any:
        raise NotImplementedError


class _Aliasing:
    """Refuses written tensors that overlap another. That depends on addresses, so it is asked on every call."""

    def __init__(self, call: Call) -> None:
        spans = {slot: span(tensor) for slot, tensor in enumerate(call.tensors()) if tensor is not None}
        written = call.written()
        self.pairs = [(a, b, -spans[b], spans[a]) for a in written for b in spans if b > a or b not in written]
        self.interleaved: set[tuple[int, int, int]] = set()  # the exact answer is slow, and follows from the distance

    def check(self, call: Call, addresses: list[int]) -> None:
        for a, b, low, high in self.pairs:
            if low < (distance := addresses[b] - addresses[a]) < high and (a, b, distance) not in self.interleaved:
                if overlap(call.tensors()[a], call.tensors()[b]):
                    raise ValueError(f"{call.names[a]} is written, so it must not overlap {call.names[b]}")
                self.interleaved.add((a, b, distance))


class _Runner(Runner):
    def __init__(self, call: Call, aliasing: _Aliasing | None) -> None:
        first, (shape, dtype) = call.tensors()[0], call.result()
        plan = Plan(()) if 0 in shape else call.plan(_layouts(call), describe(first.get_device()))
        super().__init__(plan, first.device, shape, dtype)
        self.result, self.aliasing = (shape, call.strides() or self.result[1], dtype), aliasing


def dispatch(call: Call) -> Any:
    tensors = call.tensors()
    if is_dynamo_compiling() or intercepted(tensors):
        return _in_graph(call)
    if not (
        torch.is_grad_enabled() and fallback.all_plain(tensors) and (wanting := gradients.wanting_gradients(tensors))
    ):
        return run(call)
    for slot in call.written():
        gradients.check_writable(tensors[slot], call.names[slot])
    with torch.no_grad():
        result = run(call)
    return gradients.guard(result, wanting)


def run(call: Call) -> Any:
    """A call that looks like an earlier one has passed the same checks, and goes straight to its launches."""
    tensors, key = call.tensors(), call.options()
    addresses = signature(tensors, key)
    runner: Any = _remembered.runners.get(tuple(key)) if addresses and call.operator not in settings.disable else None
    if runner is None:
        call.check()
        if not addresses and being_traced(tensors):
            return _in_graph(call)
        call.check_limits()
        first = tensors[0]
        for slot in call.written():
            check_distinct_elements(call.names[slot], tensors[slot])
        aliasing = None
        if call.written() and addresses and not first.is_meta:
            aliasing = _Aliasing(call)
            aliasing.check(call, addresses)
        if not fallback.has_kernel(
            call.operator,
            first,
            bool(addresses),
            name=call.names[0],
            fallback_reason=call.fallback_reason(),
            dtypes=call.kernel_dtypes,
        ):
            _collect_kernels(call)
            with without_autocast(first):
                return call.empty() if first.is_meta else call.reference()
        runner = _remembered.add(tuple(key), _Runner(call, aliasing))
    assert addresses
    if runner.aliasing:
        runner.aliasing.check(call, addresses)
        gradients.announce_writes([tensors[slot] for slot in call.written()])
    return call.launch(runner, addresses)


def _layouts(call: Call) -> list[Layout | None]:
    return [None if tensor is None else Layout.of(tensor, slot) for slot, tensor in enumerate(call.tensors())]


def _collect_kernels(call: Call) -> None:
    first = call.tensors()[0]
    if dry_runs and 0 not in call.result()[0] and first.dtype in call.kernel_dtypes and not call.fallback_reason():
        (device, every_size, kernels), layouts = dry_runs[-1], _layouts(call)
        kernels.update(call.plan(layouts, device).kernels)
        if every_size:
            kernels.update(call.every_kernel(layouts, device))


def _in_graph(call: Call) -> Any:
    call.check()
    operator, arguments = call.node()
    return library.in_graph(operator, call.tensors(), *arguments)


def define(schema: str, make: Callable[..., Call]) -> None:
    """Register the operator whose arguments `make` takes."""

    def fake(*arguments: Any) -> Any:
        call = make(*arguments)
        first: Tensor = call.tensors()[0]
        if first.device.type == "meta":
            _collect_kernels(call)
        return call.empty()

    library.define(schema, lambda *arguments: run(make(*arguments)), fake)

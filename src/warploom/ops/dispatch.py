"""The way from any operator's call to a traced graph, a kernel or the reference."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from warploom.ops import fallback, gradients
from warploom.ops.aliasing import check_distinct_elements, span
from warploom.ops.call import Call
from warploom.runtime.launch import Runner, RunnerCache, signature
from warploom.runtime.plan import Plan, dry_runs
from warploom.runtime.precision import without_autocast
from warploom.runtime.settings import settings
from warploom.runtime.target import describe
from warploom.torch_private.tensors import any_requires_grad
from warploom.torch_private.tracing import being_traced, intercepted

_cache = RunnerCache()


def forget_plans() -> None:
    """In every thread, and at no cost to a warm call."""
    global _cache
    _cache = RunnerCache()


class _Writes:
    """Refuses written tensors that overlap another. That depends on addresses, so it is asked on every call."""

    def __init__(self, tensors: tuple[Any, ...], slots: list[int]) -> None:
        spans = {slot: span(tensor) for slot, tensor in enumerate(tensors) if tensor is not None}
        self.slots = slots
        self.pairs = [(a, b, -spans[b], spans[a]) for a in slots for b in spans if b > a or b not in slots]
        self.allowed: set[tuple[int, int, int]] = set()  # the exact answer is slow, and follows from the distance

    def check(self, call: Call, addresses: list[int]) -> None:
        for a, b, low, high in self.pairs:
            if low < (distance := addresses[b] - addresses[a]) < high and (a, b, distance) not in self.allowed:
                call.check_overlap(a, b)
                self.allowed.add((a, b, distance))


class _Runner(Runner):
    def __init__(self, call: Call, writes: _Writes | None) -> None:
        first, out = call.tensors()[0], call.result_layout()
        plan = Plan(()) if 0 in out.shape else call.plan(describe(first.get_device()))
        super().__init__(plan, first.device, out.shape, out.dtype)
        self.result, self.writes = (out.shape, out.strides, out.dtype), writes


def dispatch(call: Call) -> Any:
    tensors = call.tensors()
    # What intercepts a call does see the reference, which serves the tensors that no kernel can read.
    if is_dynamo_compiling() or (intercepted(tensors) and signature(tensors, []) is not None):
        return call.trace()
    if not (torch.is_grad_enabled() and any_requires_grad(*tensors) and fallback.all_plain(tensors)):
        return run(call, tensors)
    wanting = gradients.wanting_gradients(tensors)
    written = [slot for slot in call.mutable if tensors[slot] is not None]
    for slot in written:
        gradients.check_writable(tensors[slot], call.names()[slot])
    with torch.no_grad():
        result = run(call, tensors)
    if written and result is tensors[written[0]]:
        return gradients.guard_in_place(result, wanting)
    return gradients.guard(result, wanting)


def run(call: Call, tensors: tuple[Any, ...]) -> Any:
    """A call that looks like an earlier one has passed the same checks, and goes straight to its launches."""
    key = call.options()
    addresses = signature(tensors, key)
    try:
        runner: Any = _cache.runners.get(tuple(key)) if addresses and call.operator not in settings.disable else None
    except TypeError:  # an unhashable option, which the checks name
        runner = None
    if runner is None or addresses is None:
        return _run_cold(call, tensors, addresses, tuple(key))
    if writes := runner.writes:
        writes.check(call, addresses)
        gradients.announce_writes([tensors[slot] for slot in writes.slots])
    return call.launch(runner, addresses)


def _run_cold(call: Call, tensors: tuple[Any, ...], addresses: list[int] | None, key: tuple[Any, ...]) -> Any:
    """addresses: None unless a kernel could read every tensor."""
    if not addresses and being_traced(tensors):
        return call.trace()
    call.check()
    call.check_limits()
    first, writes, written = tensors[0], None, [slot for slot in call.mutable if tensors[slot] is not None]
    for slot in written:
        check_distinct_elements(call.names()[slot], tensors[slot])
    if addresses and (repacked := call.repacked()) is not call:
        return run(repacked, repacked.tensors())
    if written and addresses and not first.is_meta:
        writes = _Writes(tensors, written)
        writes.check(call, addresses)
    name, reason, dtypes = call.names()[0], call.fallback_reason(), call.kernel_dtypes or (first.dtype,)
    if not fallback.has_kernel(call.operator, first, bool(addresses), name=name, fallback_reason=reason, dtypes=dtypes):
        collect_kernels(call)
        with without_autocast(first):
            return call.empty() if first.is_meta else call.reference()
    assert addresses
    cache = _cache  # if the tuning table changes meanwhile, this plan is forgotten with the rest
    runner = cache.add(key, _Runner(call, writes))
    if writes:
        gradients.announce_writes([tensors[slot] for slot in written])
    return call.launch(runner, addresses)


def collect_kernels(call: Call) -> None:
    """For a dry run, if one is under way."""
    if not dry_runs or 0 in call.result()[0] or call.fallback_reason():
        return
    if call.kernel_dtypes is None or call.tensors()[0].dtype in call.kernel_dtypes:
        target, every_size, kernels = dry_runs[-1]
        kernels.update(call.plan(target).kernels)
        if every_size:
            kernels.update(call.every_kernel(target))

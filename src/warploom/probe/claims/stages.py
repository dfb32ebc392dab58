"""The library's GEMM and attention, timed with each stage count."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warploom import pipeline as pl
from warploom.bench import Refusal, timing
from warploom.bench.harness import open_harness, plain_call
from warploom.bench.machine import current_target
from warploom.bench.suite import Random
from warploom.bench.timing import graph_clock
from warploom.gemm import candidates, cost
from warploom.gemm.tiles import Tiling
from warploom.ops.attention.dense import AttentionCall
from warploom.ops.linear.api import LinearCall
from warploom.ops.linear.plan import describe_problem, plan_tiling
from warploom.pipeline.declare import Loop
from warploom.probe.finding import MARGIN, SLACK, Check, Found, Measurement, Probe, Reading, Readings
from warploom.probe.measuring import checked_errors, meta, poisoned, random, sample
from warploom.runtime.compiler import Kernel
from warploom.runtime.launch import Runner
from warploom.runtime.plan import Launch, Plan
from warploom.runtime.target import Target

CLAIMED_DEPTHS, CLAIMED_SAVING = (3, 4), 0.4
HEADS, KEY_HEADS, INPUT_SETS = 32, 8, 4
FEWEST_VALUE_STAGES = 2  # since the PV GEMM runs an iteration late
GEMMS = {"GEMM, {}x{}x{}".format(*shape): shape for shape in ((4096, 4096, 4096), (16, 14336, 4096))}
# Batch, queries, keys and head size.
ATTENTIONS = {
    "Prefill, 2 x 2048 tokens, heads of 64": (2, 2048, 2048, 64),
    "Prefill, 2 x 2048 tokens, heads of 128": (2, 2048, 2048, 128),
    "Decode, 8 x 4096 keys, heads of 128": (8, 1, 4096, 128),
}


def gemm_by_stages(call: LinearCall, target: Target) -> dict[int, Tiling]:
    """The cost model's tiling, by its stages."""
    tiling = cost.choose(describe_problem(call), target)
    depths = range(candidates.FEWEST_STAGES, candidates.stages_of(tiling.variant) + 1)
    return {depth: tiling._replace(variant=candidates.with_stages(tiling.variant, depth)) for depth in depths}


def _with_stages(item: Any, stages: dict[str, int], made: dict[str, Any]) -> Any:
    """A phase of a pipeline, with the stages of some buffers fixed. `made` keeps one object for each of those."""
    if isinstance(item, Loop):
        return type(item)(*(_with_stages(each, stages, made) for each in item._body))
    buffers = (made.setdefault(b.name, replace(b, stages=stages.get(b.name, b.stages))) for b in item.buffers)
    return replace(item, buffers=tuple(buffers))


def _with_key_stages(launch: Launch, plan: pl.Plan, depth: int) -> Launch:
    """The kernel knows its buffers only through the plan's types, so it runs unchanged on others."""
    pipeline, stages = copy.copy(plan.pipeline), {"Keys": depth, "Values": max(depth, FEWEST_VALUE_STAGES)}
    made: dict[str, Any] = {}
    pipeline._phases = tuple(_with_stages(phase, stages, made) for phase in pipeline._phases)
    other = pipeline.plan()
    before, after = launch.kernel.source.split(plan.source())
    kernel = launch.kernel._replace(source=before + other.source() + after)
    return launch._replace(kernel=kernel, shared_bytes=other.shared_bytes, pipeline=other)


def attention_by_stages(call: AttentionCall, target: Target) -> dict[int, Plan]:
    """The call's plan, by the stages of its keys."""
    whole = call.plan(target)
    (launch,) = whole.launches
    plan = launch.pipeline
    assert isinstance(plan, pl.Plan)
    deepest = next(plan.stages_of(buffer) for buffer in plan._flow.channel_of if buffer.name == "Keys")
    return {depth: whole._replace(launches=(_with_key_stages(launch, plan, depth),)) for depth in range(1, deepest + 1)}


def label(depth: int) -> str:
    return f"depth {depth}"


def _gemm_times(shape: tuple[int, int, int]) -> Readings:
    call = plain_call(*shape, torch.float16, current_target())
    tilings = gemm_by_stages(call, current_target())
    with open_harness(call) as harness:
        for depth, tiling in tilings.items():
            if fault := harness.capture(tiling):
                raise Refusal(f"the GEMM at {label(depth)}: {fault}")
        times = harness.time(list(tilings.values()), timing.READING_MICROSECONDS, timing.ROUNDS)
    return {label(depth): Reading.of(times[tiling]) for depth, tiling in tilings.items()}


def attention_call(make: Random, batch: int, queries: int, keys: int, dim: int) -> AttentionCall:
    k, v = (make(batch, KEY_HEADS, keys, dim) for _ in "kv")
    return AttentionCall(make(batch, HEADS, queries, dim), k, v)


def _attend(runner: Runner, out: Tensor, call: AttentionCall) -> None:
    runner.run([0 if tensor is None else tensor.data_ptr() for tensor in call.tensors()], call.numbers(), out)


def _attention_times(*shape: int) -> Readings:
    calls, clocks = [attention_call(random, *shape) for _ in range(INPUT_SETS)], {}
    exact = calls[0].reference().transpose(1, 2)  # as it is stored
    for depth, plan in attention_by_stages(calls[0], current_target()).items():
        out = poisoned(*exact.shape)
        attend = partial(_attend, Runner(plan, out.device, out.shape, out.dtype), out)
        attend(calls[0])
        checked_errors(f"attention at {label(depth)}", out, exact)
        clocks[label(depth)] = graph_clock(attend, [(call,) for call in calls])
    return sample(clocks)


def measure() -> list[Measurement]:
    gemms = [Measurement(name, "us", _gemm_times(shape)) for name, shape in GEMMS.items()]
    return gemms + [Measurement(name, "us", _attention_times(*shape)) for name, shape in ATTENTIONS.items()]


def judge(found: Found) -> list[Check]:
    checks, favoured = [], set(map(label, CLAIMED_DEPTHS))
    for name, times in found.items():
        if claimed := [times[depth] for depth in favoured & times.keys()]:
            ratio = min(claimed).over(min(time for depth, time in times.items() if depth not in favoured))
            checks.append(Check(f"{name}: time at depth 3 or 4 over the best other", "times", ratio, most=MARGIN))
        if name in ATTENTIONS:
            ratio = min(time for depth, time in times.items() if depth != label(1)).over(times[label(1)])
            most = 1 - CLAIMED_SAVING * (1 - SLACK)
            checks.append(Check(f"{name}: best time over that at depth 1", "times", ratio, most=most))
    return checks


def kernels(target: Target) -> Iterator[Kernel]:
    plans = [
        p for shape in ATTENTIONS.values() for p in attention_by_stages(attention_call(meta, *shape), target).values()
    ]
    for shape in GEMMS.values():
        call = plain_call(*shape, torch.float16, target)
        plans += [plan_tiling(describe_problem(call), tiling) for tiling in gemm_by_stages(call, target).values()]
    return (kernel for plan in plans for kernel in plan.kernels)


PROBE = Probe(
    "Three or four stages are best, and prefetch takes 40% off attention.",
    "warploom's own fp16 kernels, each with the tile that it would choose, with every stage count that fits. Results "
    "are checked, and then timed under graph replay on rotating inputs. At depth 1, attention loads no keys until it "
    "has multiplied the last. That load still overlaps the softmax, and the values keep the two stages that the kernel "
    "needs, so a kernel with no overlap at all would be slower than this one. A depth that ties with the best counts "
    "as best.",
    measure,
    judge,
    kernels,
)

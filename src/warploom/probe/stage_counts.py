"""The library's own GEMM and attention, planned with each stage count that fits."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import warploom as wl
from warploom.gemm import candidates, cost
from warploom.gemm.tiles import Tiling
from warploom.ops.attention.dense import AttentionCall
from warploom.ops.linear.api import LinearCall
from warploom.ops.linear.plan import describe_problem, record_calls
from warploom.pipeline import Plan
from warploom.pipeline.declare import Loop
from warploom.runtime.plan import Launch, dry_run
from warploom.runtime.plan import Plan as Launches
from warploom.runtime.target import Target

FEWEST_VALUE_STAGES = 2  # since the PV GEMM runs an iteration late


def meta(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float16, device="meta")


def gemm_call(rows: int, columns: int, depth: int, target: Target) -> LinearCall:
    with dry_run(target, every_size=False), record_calls() as calls:
        wl.linear(meta(rows, depth), meta(columns, depth))
    return calls[0]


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


def _with_key_stages(launch: Launch, plan: Plan, depth: int) -> Launch:
    """The kernel knows its buffers only through the plan's types, so it runs unchanged on others."""
    pipeline, stages = copy.copy(plan.pipeline), {"Keys": depth, "Values": max(depth, FEWEST_VALUE_STAGES)}
    made: dict[str, Any] = {}
    pipeline._phases = tuple(_with_stages(phase, stages, made) for phase in pipeline._phases)
    other = pipeline.plan()
    before, after = launch.kernel.source.split(plan.source())
    kernel = launch.kernel._replace(source=before + other.source() + after)
    return launch._replace(kernel=kernel, shared_bytes=other.shared_bytes, pipeline=other)


def attention_by_stages(call: AttentionCall, target: Target) -> dict[int, Launches]:
    """The call's plan, by the stages of its keys."""
    whole = call.plan(target)
    (launch,) = whole.launches
    plan = launch.pipeline
    assert isinstance(plan, Plan)
    deepest = next(plan.stages_of(buffer) for buffer in plan._flow.channel_of if buffer.name == "Keys")
    return {depth: whole._replace(launches=(_with_key_stages(launch, plan, depth),)) for depth in range(1, deepest + 1)}

"""The library's GEMM and attention, timed with each stage count."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from torch import Tensor

from warploom.bench import Refusal, timing
from warploom.bench.harness import open_harness
from warploom.bench.machine import current_target
from warploom.bench.timing import graph_clock
from warploom.ops.attention.dense import AttentionCall
from warploom.ops.linear.plan import describe_problem, plan_tiling
from warploom.probe.finding import MARGIN, SLACK, Check, Measurement, Probe, Reading, Readings
from warploom.probe.measuring import checked_errors, poisoned, random, sample
from warploom.probe.stage_counts import attention_by_stages, gemm_by_stages, gemm_call, meta
from warploom.runtime.compiler import Kernel
from warploom.runtime.launch import Runner
from warploom.runtime.target import Target

CLAIMED_DEPTHS, CLAIMED_SAVING = (3, 4), 0.4
HEADS, KEY_HEADS, INPUT_SETS = 32, 8, 4
GEMMS = {"GEMM, {}x{}x{}".format(*shape): shape for shape in ((4096, 4096, 4096), (16, 14336, 4096))}
# Batch, queries, keys and head size.
ATTENTIONS = {
    "Prefill, 2 x 2048 tokens, heads of 64": (2, 2048, 2048, 64),
    "Prefill, 2 x 2048 tokens, heads of 128": (2, 2048, 2048, 128),
    "Decode, 8 x 4096 keys, heads of 128": (8, 1, 4096, 128),
}


def label(depth: int) -> str:
    return f"depth {depth}"


def _gemm_times(shape: tuple[int, int, int]) -> Readings:
    call = gemm_call(*shape, current_target())
    tilings = gemm_by_stages(call, current_target())
    with open_harness(call) as harness:
        for depth, tiling in tilings.items():
            if fault := harness.capture(tiling):
                raise Refusal(f"the GEMM at {label(depth)}: {fault}")
        times = harness.time(list(tilings.values()), timing.READING_MICROSECONDS, timing.ROUNDS)
    return {label(depth): Reading.of(times[tiling]) for depth, tiling in tilings.items()}


def attention_call(make: Callable[..., Tensor], batch: int, queries: int, keys: int, dim: int) -> AttentionCall:
    k, v = (make(batch, KEY_HEADS, keys, dim) for _ in "kv")
    return AttentionCall(make(batch, HEADS, queries, dim), k, v)


def _attend(runner: Runner, out: Tensor, call: AttentionCall) -> None:
    runner([0 if tensor is None else tensor.data_ptr() for tensor in call.tensors()], call.numbers(), out)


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


def judge(found: Mapping[str, Readings]) -> list[Check]:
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
        call = gemm_call(*shape, target)
        plans += [plan_tiling(describe_problem(call), tiling) for tiling in gemm_by_stages(call, target).values()]
    return (launch.kernel for plan in plans for launch in plan.launches)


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

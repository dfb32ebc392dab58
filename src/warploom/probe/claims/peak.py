"""One GEMM on three generations of tensor-core instructions, with sums in fp32 and in fp16."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from cuda.bindings import driver as cu
from torch import Tensor

import warploom as wl
from warploom import pipeline as pl
from warploom.bench.machine import current_target
from warploom.bench.timing import Function, graph_clock
from warploom.gemm.wgmma import LINE_BYTES, MMA_ROWS, SLAB, WARP_ROWS
from warploom.pipeline.registers import GROUP_WARPS, LANES
from warploom.probe.finding import SLACK, Check, Found, Measurement, Probe, Reading, Readings
from warploom.probe.kernels import PTX_TYPES, count_words, kernel, mma_source, room, sources, wmma_source
from warploom.probe.measuring import ROUNDING_ERROR, checked_errors, meta, poisoned, random, sample
from warploom.runtime import driver
from warploom.runtime.compiler import Kernel
from warploom.runtime.plan import Constants, dry_run
from warploom.runtime.target import Target

CLAIMED_RATE = 1852
SIZE, TILE_ROWS, TILE_COLUMNS, STAGES = 4096, 128, 256, 4
WARP_SIDE, PITCH = 64, SLAB + 8  # of the two kernels that copy
PATCH_COLUMNS, MATH_REGISTERS, SM_WARPS = 8, 200, 64
CALLS_A_GRAPH = 4
RATE = "Speed"
# With fp16 sums, a lost instruction's terms would leave three times this.
_ALLOWED_ERRORS = {torch.float32: ROUNDING_ERROR, torch.float16: 2e-2}


@dataclass(frozen=True)
class Gemm:
    run: pl.Kernel
    plan: pl.Plan
    sums: torch.dtype

    def __call__(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        self.run(SIZE // TILE_ROWS * (SIZE // TILE_COLUMNS), x=x, weight=weight, out=out)

    def registers(self) -> int:
        _, function = driver.load(*sources([self.run]), self.plan.shared_bytes, torch.cuda.current_device())
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS
        return driver.checked("count a kernel's registers", cu.cuFuncGetAttribute(attribute, function))

    def occupancy(self) -> float:
        return 100 * self.run.resident_blocks() * self.plan.threads / (current_target().sms * SM_WARPS * LANES)


def _constants(sums: torch.dtype) -> Constants:
    return {"SIZE": SIZE, "TILE_ROWS": TILE_ROWS, "TILE_COLUMNS": TILE_COLUMNS, "Accumulator": sums}


def _copying(sums: torch.dtype, square: str, instruction: str) -> Gemm:
    warps, lines = TILE_ROWS * TILE_COLUMNS // WARP_SIDE**2, STAGES * (TILE_ROWS + TILE_COLUMNS)
    pipeline = room(warps, lines * PITCH * torch.float16.itemsize)
    run = kernel(
        "cp_async_gemm",
        "cp_async_gemm",
        dict.fromkeys(("x", "weight", "out"), torch.float16),
        _constants(sums) | {"STAGES": STAGES, "WARP_SIDE": WARP_SIDE, "PITCH": PITCH},
        instruction,
        f'#include "probe/kernels/{square}.cuh"',
        pipeline=pipeline,
    )
    return Gemm(run, pipeline.plan(), sums)


def _wmma(sums: torch.dtype) -> Gemm:
    return _copying(sums, "wmma", wmma_source(WARP_ROWS, WARP_ROWS, "col", "shared", sums))


def _mma_sync(sums: torch.dtype) -> Gemm:
    instruction = f"mma.sync.aligned.m16n8k16.row.col.{PTX_TYPES[sums]}.f16.f16.{PTX_TYPES[sums]}"
    sum_words = count_words(WARP_ROWS * PATCH_COLUMNS, LANES, sums)
    return _copying(sums, "mma_sync", mma_source(instruction, sum_words, operand_words=(4, 2)))


def _wgmma(sums: torch.dtype) -> Gemm:
    x, weight = pl.Buffer("X", TILE_ROWS * LINE_BYTES), pl.Buffer("Weight", TILE_COLUMNS * LINE_BYTES)
    math = pl.Role("Math", TILE_ROWS // WARP_ROWS, registers=MATH_REGISTERS)
    steps = pl.Steps(pl.Role("Loader").loads(x, weight), math.reads(x, weight, in_flight=1))
    pipeline = pl.Pipeline("wgmma probe", steps, max_stages=STAGES)
    maps = {
        name: pl.TensorMap(torch.float16, rows, SLAB) for name, rows in (("x", TILE_ROWS), ("weight", TILE_COLUMNS))
    }
    instruction = f"wgmma.mma_async.sync.aligned.m{MMA_ROWS}n{TILE_COLUMNS}k16.{PTX_TYPES[sums]}.f16.f16"
    source = mma_source(instruction, count_words(MMA_ROWS * TILE_COLUMNS, GROUP_WARPS * LANES, sums))
    parameters = {**maps, "out": torch.float16}
    run = kernel("wgmma_gemm", "wgmma_gemm", parameters, _constants(sums), source, pipeline=pipeline)
    return Gemm(run, pipeline.plan(), sums)


GEMMS = {
    f"{name}, fp{torch.finfo(sums).bits} sums": build(sums)
    for name, build in (("WMMA", _wmma), ("mma.sync", _mma_sync), ("wgmma", _wgmma))
    for sums in _ALLOWED_ERRORS
}
_LIBRARIES: dict[str, Function] = {
    "wl.linear, fp32 sums": lambda x, weight, out: wl.linear(x, weight, out=out),
    "cuBLAS, fp32 sums": lambda x, weight, out: torch.mm(x, weight.T, out=out),
}


def measure() -> list[Measurement]:
    x, weight = random(SIZE, SIZE), random(SIZE, SIZE, std=SIZE**-0.5)
    exact, errors, clocks = x.double() @ weight.double().T, {}, {}
    contenders: dict[str, Function] = {**GEMMS, **_LIBRARIES}
    for label, run in contenders.items():
        run(x, weight, out := poisoned(SIZE, SIZE))
        allowed = _ALLOWED_ERRORS[run.sums if isinstance(run, Gemm) else torch.float32]
        errors[label] = Reading.of((100 * checked_errors(label, out, exact, allowed)).tolist())
        clocks[label] = graph_clock(run, [(x, weight, out)] * CALLS_A_GRAPH)

    def each(fact: Callable[[Gemm], float]) -> Readings:
        return {label: Reading.of([fact(gemm)]) for label, gemm in GEMMS.items()}

    return [
        Measurement(RATE, "TFLOP/s", sample(clocks, lambda microseconds: 2 * SIZE**3 / microseconds / 1e6)),
        Measurement("Error of a row, against fp64", "%", errors),
        Measurement("Registers of a thread, at launch", "registers", each(Gemm.registers)),
        Measurement("Occupancy: the share of an SM's warps that fit", "%", each(Gemm.occupancy)),
    ]


def judge(found: Found) -> list[Check]:
    fastest = max(found[RATE], key=found[RATE].__getitem__)
    return [Check(f"the fastest: {fastest}", "TFLOP/s", found[RATE][fastest], CLAIMED_RATE * (1 - SLACK))]


def kernels(target: Target) -> list[Kernel]:
    x = meta(SIZE, SIZE)
    with dry_run(target, every_size=False) as linear:
        wl.linear(x, x)
    return [*sources(gemm.run for gemm in GEMMS.values()), *linear]


PROBE = Probe(
    "An H100 reaches 1852 dense fp16 TFLOP/s.",
    f"One GEMM of random fp16 matrices, {SIZE} square, in tiles of {TILE_ROWS}x{TILE_COLUMNS} with {STAGES} stages. "
    "WMMA and mma.sync share a cp.async loader, so only the instruction differs; wgmma has TMA. All three are plain "
    "kernels, so two tuned ones run beside them. Results are checked, and then timed under graph replay in bursts of "
    "10 ms, after which a GPU may slow to its power limit. Errors include rounding the result to fp16.",
    measure,
    judge,
    kernels,
)

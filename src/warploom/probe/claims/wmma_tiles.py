"""WMMA's tile shapes and operand layouts, on the scores of a decoding step."""

import math
from functools import partial

import torch
from torch import Tensor

from warploom import pipeline as pl
from warploom.bench.timing import ROTATED_BYTES, graph_clock
from warploom.pipeline.registers import LANES
from warploom.probe.finding import MARGIN, Check, Found, Measurement, Probe, Reading, Readings
from warploom.probe.kernels import kernel, sources, wmma_source
from warploom.probe.measuring import checked_errors, poisoned, random, sample

HEADS, QUERIES, DIM, WARPS = 128, 32, 128, 4
SHORT, LONG = 128, 8192
SQUARE, TALL = "16x16x16", "32x8x16"
COLUMN_MAJOR, ROW_MAJOR = "column-major", "row-major"
TIMES = {keys: f"Time of the scores, {keys} keys" for keys in (SHORT, LONG)}
_KERNELS = {
    (shape, layout): kernel(
        "scores",
        "score_keys",
        {"q": torch.float16, "k": torch.float16, "scores": torch.float32, "keys": int},
        {"QUERIES": QUERIES, "DIM": DIM, "Accumulator": torch.float32},
        wmma_source(*sizes, qualifier, "global", torch.float32),
        threads=WARPS * LANES,
    )
    for shape, sizes in ((SQUARE, (16, 16)), (TALL, (32, 8)))
    for layout, qualifier in ((COLUMN_MAJOR, "col"), (ROW_MAJOR, "row"))
}


def _score(run: pl.Kernel, q: Tensor, k: Tensor, scores: Tensor) -> None:
    keys = scores.shape[-1]
    run(HEADS * keys // (WARPS * QUERIES), q=q, k=k, scores=scores, keys=keys)


def _times(keys: int) -> Readings:
    copies = math.ceil(ROTATED_BYTES / (HEADS * keys * DIM * torch.float16.itemsize))
    inputs = [(random(HEADS, QUERIES, DIM), random(HEADS, keys, DIM)) for _ in range(copies)]
    exact, clocks = inputs[0][0].float() @ inputs[0][1].float().mT, {}
    for (shape, layout), run in _KERNELS.items():
        label, scores = f"{shape}, {layout}", poisoned(*exact.shape, dtype=torch.float32)
        sets = [(q, k if layout == COLUMN_MAJOR else k.mT.contiguous(), scores) for q, k in inputs]
        _score(run, *sets[0])
        checked_errors(label, scores, exact)
        clocks[label] = graph_clock(partial(_score, run), sets)
    return sample(clocks)


def measure() -> list[Measurement]:
    return [Measurement(name, "us", _times(keys)) for keys, name in TIMES.items()]


def judge(found: Found) -> list[Check]:
    def best(keys: int, trait: str) -> Reading:
        return min(reading for label, reading in found[TIMES[keys]].items() if trait in label)

    contests = [(SHORT, SQUARE, TALL), (LONG, TALL, SQUARE), *((keys, COLUMN_MAJOR, ROW_MAJOR) for keys in TIMES)]
    return [
        Check(
            f"speed of {winner} over {loser}, {keys} keys", "times", best(keys, loser).over(best(keys, winner)), MARGIN
        )
        for keys, winner, loser in contests
    ]


PROBE = Probe(
    "16x16x16 WMMA tiles win on short KV caches and 32x8x16 on long ones; column-major operands beat row-major.",
    f"The scores of {HEADS} heads, each with {QUERIES} queries of size {DIM}, with no softmax. Fragments come straight "
    "from global memory, and the caches rotate through enough copies to stay out of L2. Column-major keeps each key's "
    "values together, and row-major is its transpose; the queries' layout is the same in both. Results are checked, "
    "and then timed under graph replay. A shape is judged in its better layout, and a layout in its better shape. "
    "Hopper builds both shapes from the same 16x8x16 instruction, and most of this work is moving bytes.",
    measure,
    judge,
    lambda _: sources(_KERNELS.values()),
)

"""The rule, and each claim's checks, on made-up measurements."""

import math

import pytest

from warploom.probe import NAMES
from warploom.probe.claims import (
    banks,
    barriers,
    coherence,
    fusion,
    graphs,
    launches,
    peak,
    stages,
    warp_sync,
    wmma_tiles as tiles,
)
from warploom.probe.finding import Check, Finding, Reading
from warploom.probe.runner import load


def near(value):
    return Reading(value, 0.999 * value, 1.001 * value, 9)


def test_a_reading_is_a_median_between_quartiles():
    assert Reading.of([9, 1, 5, 3, 700]) == (5, 3, 9, 5)
    assert Reading.of([168]) == (168, 168, 168, 1)
    assert Reading(6, 4, 8, 9).over(Reading(2, 1, 4, 5)) == (3, 1, 8, 5)
    assert near(1).over(Reading(2, 0, 4, 9)) is None


@pytest.mark.parametrize("samples", [[], [1, math.nan], [math.inf]])
def test_a_broken_measurement_gives_no_reading(samples):
    with pytest.raises(ValueError, match="not finite"):
        Reading.of(samples)


@pytest.mark.parametrize(
    ("low", "high", "least", "most", "verdict"),
    [
        (10, 50, 10, 50, "holds"),
        (9, 20, 10, 50, "undecided"),
        (40, 51, 10, 50, "undecided"),
        (5, 60, 10, 50, "undecided"),
        (5, 9, 10, 50, "false"),
        (51, 60, 10, 50, "false"),
        (1e9, 2e9, 10, None, "holds"),
        (0, 0, None, 0, "holds"),
        (1, 2, None, 0, "false"),
    ],
)
def test_a_check_is_decided_only_by_its_whole_spread(low, high, least, most, verdict):
    assert Check("time", "ns", Reading((low + high) / 2, low, high, 9), least, most).verdict == verdict


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ([2, 2], "holds"),
        ([9, 9], "false"),
        ([2, 9], "partly"),
        ([2, 9, None], "partly"),
        ([2, None], "undecided"),
        ([9, None], "undecided"),
        ([], "undecided"),
    ],
)
def test_a_claim_follows_its_checks(values, verdict):
    checks = [Check("time", "ns", value and near(value), 1, 3) for value in values]
    assert Finding("name", "claim", "method", checks=checks).verdict == verdict


def depths(*times, first=1):
    return {stages.label(depth): time for depth, time in enumerate(times, first)}


def scores(*times):
    labels = [f"{shape}, {layout}" for shape in (tiles.SQUARE, tiles.TALL) for layout in ("column-major", "row-major")]
    return dict(zip(labels, times, strict=True))


GEMM, (PREFILL, SHALLOW, _) = next(iter(stages.GEMMS)), stages.ATTENTIONS
# Each makes measurements from a number: what the claim says at 1, and nothing like it at 0.
MADE_UP = {
    "barriers": lambda t: {
        barriers.TIME: {barriers.BLOCK: 60 - 30 * t, barriers.CLUSTER: 600 - 300 * t, barriers.GRID: 900 + 200 * t}
    },
    "warp_sync": lambda t: {name: {warp_sync.FULL: 1 + 2 * t, warp_sync.HALF: 1} for name in warp_sync.TIMES.values()},
    "launches": lambda t: {side: {"plain": 1, "cooperative": 1 + 1.2 * t} for side in (launches.HOST, launches.DEVICE)},
    "graphs": lambda t: {
        graphs.TIME: {"eager": 28, "replayed": 28 - 9 * t},
        graphs.JITTER: {"eager": 4, "replayed": 4 - 3 * t},
    },
    "banks": lambda t: {banks.BANDWIDTH: {"stride 1": 32, "stride 32": 1 + 31 * t}},
    "coherence": lambda t: {coherence.STALE: {coherence.UNORDERED: 0.1 - 0.1 * t}},
    "wmma_tiles": lambda t: {
        tiles.TIMES[tiles.SHORT]: scores(3 - t, 3, 3, 3),
        tiles.TIMES[tiles.LONG]: scores(3, 3, 3 - t, 3),
    },
    "peak": lambda t: {peak.RATE: {"WMMA": 300, "wgmma": 700 + 1152 * t}},
    "stages": lambda t: {
        GEMM: depths(10, 9, 9 - 2 * t, 8, first=2),
        PREFILL: depths(10, 9, 10 - 4 * t, 10),
        SHALLOW: depths(10, 9 - 3 * t),
    },
    "fusion": lambda t: {fusion.HIT_RATE: {"unfused": 50 + 18 * t, "fused": 50 + 42 * t}},
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("truth", "verdict"), [(1, "holds"), (0, "false")])
def test_every_claim_can_hold_and_can_be_false(name, truth, verdict):
    found = {key: {label: near(x) for label, x in values.items()} for key, values in MADE_UP[name](truth).items()}
    assert Finding(name, "", "", checks=load(name).judge(found)).verdict == verdict

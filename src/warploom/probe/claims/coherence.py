"""Whether one SM sees what another has written, and how soon."""

from functools import partial

import torch

from warploom.bench import Refusal
from warploom.probe.finding import Check, Found, Measurement, Probe
from warploom.probe.kernels import kernel, room, sources
from warploom.probe.measuring import loop_clock, sample
from warploom.runtime.arch import SM90

PAIR, LINE_WORDS, READS = 2, 32, 1000
STALE, HAND_OFF = "Stale reads", "Time of a hand-off"
UNORDERED = "through L1, with no acquire"
_READERS = {
    UNORDERED: {"ordered": False, "past_l1": False},
    "through L1, after an acquire": {"ordered": True, "past_l1": False},
    "past L1, with no acquire": {"ordered": False, "past_l1": True},
}
_ROUTES = {
    f"through {place}, {order}": {"in_cluster": in_cluster, "ordered": ordered}
    for ordered, order in enumerate(("relaxed", "release and acquire"))
    for in_cluster, place in enumerate(("L2", "cluster memory"))
}
_STALE_READS, _HAND_OFFS = (
    kernel(
        "coherence",
        entry,
        dict.fromkeys(("lines", "stale", "gave_up"), torch.int32)
        | dict.fromkeys(("ordered", "past_l1", "in_cluster", "rounds"), int),
        {"PAIR": PAIR, "LINE_WORDS": LINE_WORDS},
        pipeline=room(1, SM90.sm_shared_bytes // 2),  # with what the system takes, too much for two blocks in an SM
        cluster=PAIR,
    )
    for entry in ("stale_reads", "hand_offs")
)


def measure() -> list[Measurement]:
    lines = torch.zeros(PAIR + 1, LINE_WORDS, dtype=torch.int32, device="cuda")
    stale, gave_up = lines.new_zeros(1), lines.new_zeros(1)
    common = {"lines": lines, "stale": stale, "gave_up": gave_up, "past_l1": False, "in_cluster": False}

    def refuse_if_stuck() -> None:
        if gave_up.item():
            raise Refusal("a block gave up waiting for the other")

    def stale_share(options: dict[str, bool]) -> float:
        _STALE_READS(PAIR, **common | options, rounds=READS)
        refuse_if_stuck()
        return 100 * int(stale) / READS

    shares = sample({label: partial(stale_share, options) for label, options in _READERS.items()})
    clocks = {label: loop_clock(partial(_HAND_OFFS, PAIR, **common | options)) for label, options in _ROUTES.items()}
    times = sample(clocks, lambda there_and_back: there_and_back / 2)
    refuse_if_stuck()
    return [Measurement(STALE, "%", shares), Measurement(HAND_OFF, "ns", times)]


def judge(found: Found) -> list[Check]:
    return [Check(f"stale reads {UNORDERED}", "%", found[STALE][UNORDERED], most=0)]


PROBE = Probe(
    "Hopper keeps L1 caches coherent.",
    f"One SM writes a word and releases a flag, {READS} times in a sample. Another sees the flag, and reads the word, "
    "which it has read before. Reading past L1 is the control: it shows whether the new value had reached L2. For a "
    "hand-off, the two SMs of a cluster pass a counter to and fro, and a time is one way. Every wait is bounded.",
    measure,
    judge,
    lambda _: sources([_STALE_READS, _HAND_OFFS]),
)

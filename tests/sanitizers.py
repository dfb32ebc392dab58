"""Equivalent barriers for the two things that compute-sanitizer does not model, so that it can check all the rest."""

from warploom.runtime import compiler

EXPECT = 'asm volatile("mbarrier.arrive.expect_tx'
STAND_INS = {
    # It takes cp.async's arrival, which raises a barrier's count and later lowers it, for an overflow.
    "synccheck": {"cp.async.mbarrier.arrive.shared::cta.b64 [%0];": "cp.async.wait_all; /* %0 */"},
    # It does not see that one lane arrives for its warp after a __syncwarp. Here every lane arrives.
    "racecheck": {
        '::"r"(address), "r"(arrivals)': '::"r"(address), "r"(arrivals * LANES)',
        EXPECT: f'asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], 31;" ::"r"(address) : "memory"); {EXPECT}',
        "if (lane_index() == 0) asm": "asm",
        "if (lane_index() < peers.count)": "for (int i = 0; i < peers.count; i++)",
        "peers.rank(lane_index())": "peers.rank(i)",
    },
}
STAND_INS["racecheck"] |= STAND_INS["synccheck"]


def barriers_for(tool, header):
    for real, stand_in in STAND_INS.get(tool, {}).items():
        assert header.count(real) == 1, real
        header = header.replace(real, stand_in)
    return header


def adapt_to(tool):
    read = compiler._header
    compiler._header = lambda name: (
        barriers_for(tool, read(name)) if name == "include/sync/mbarrier.cuh" else read(name)
    )

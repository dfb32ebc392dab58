"""`constant_tables` and `constant_cache` change when the tables and pages are read, and nothing else."""

import pytest
from attention_inputs import paged, rope
from attention_oracle import assert_same_bits, check_paged
from traps import ON_GPU, captured, late_writer

import warploom as wl

PAGES = "k_pages", "v_pages"
EACH_PROMISE = pytest.mark.parametrize("promise", ["constant_tables", "constant_cache"])


def with_own_pages(call):
    return call | {name: call[name].clone() for name in PAGES}


@EACH_PROMISE
@pytest.mark.parametrize(
    ("lengths", "counts"),
    [([224], None), ([0, 3000, -1, 17], None), (list(range(300)), None), ([300, 17], [5, 1])],
    ids=["one", "skewed", "more tiles than SMs", "packed"],
)
def test_gives_the_same_bits(device, promise, lengths, counts):
    call = paged(device, lengths, counts, append=True) | {"rope": rope(device, 3000, 64)}
    plain = with_own_pages(call)
    assert_same_bits(wl.paged_attention(**call, **{promise: True}), check_paged(**plain))
    for name in PAGES:
        assert_same_bits(call[name], plain[name])


@EACH_PROMISE
def test_is_a_flag(device, promise):
    with pytest.raises(TypeError, match=f"{promise} must be True or False"):
        wl.paged_attention(**paged(device, [3]), **{promise: "yes"})


@ON_GPU
@EACH_PROMISE
def test_still_waits_for_everything_else(device, promise):
    call, turn = paged(device, [3000, 70, 0], append=True), rope(device, 3000, 64)
    expected = wl.paged_attention(**call, rope=turn)
    for name in ("q", "k", "v", *PAGES * (promise == "constant_tables")):
        write_late = late_writer(call[name])
        for _ in range(2):
            write_late()
            got = wl.paged_attention(**call, rope=turn, **{promise: True})
            assert_same_bits(got, expected, f"with {name} written late")


@ON_GPU
@EACH_PROMISE
def test_a_graph_follows_lengths_that_change_between_replays(device, promise):
    call, turn = paged(device, [3000, 3000], append=True), rope(device, 3000, 64)
    graph, got = captured(lambda: wl.paged_attention(**call, rope=turn, **{promise: True}))
    for lengths in [2999, 1], [0, 65], [3000, 3000]:
        call["kv_lengths"].copy_(call["kv_lengths"].new_tensor(lengths))
        graph.replay()
        assert_same_bits(got, wl.paged_attention(**with_own_pages(call), rope=turn))

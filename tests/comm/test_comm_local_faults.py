"""Local ranks that time out or disagree, and the ways in which one thread may drive them."""

import gc
import threading

import pytest
import torch
from traps import each, late_writer

import warploom as wl

pytestmark = pytest.mark.gpu
ALGORITHMS = ["one_shot", "two_shot", "ring"]


def ones(ranks, count=4096, dtype=torch.bfloat16):
    return [rank.empty(count, dtype=dtype).fill_(1) for rank in ranks]


def assert_all_fail(ranks, match):
    for rank in ranks:
        with pytest.raises(wl.CommunicatorError, match=match):
            rank.check()
        with pytest.raises(wl.CommunicatorError, match=match), torch.cuda.stream(rank.stream):
            rank.barrier()
    assert torch.ones(3, device="cuda").sum() == 3


@pytest.mark.parametrize("count", [4096, 1 << 21])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_ranks_that_skip_a_call_are_named(local, algorithm, count):
    ranks = local(4, timeout=0.2)
    tensors, present = ones(ranks, count), ranks[::2]
    each(present, lambda rank: [rank.all_reduce(tensors[rank.rank], algorithm=algorithm) for _ in range(3)])
    assert_all_fail(present, "ranks 1 and 3 did not join a collective within 0.2 s")
    assert tensors[0].isnan().all() and tensors[2].isnan().all()
    tensors[0].fill_(7)
    each(ranks[1:2], lambda rank: rank.all_reduce(tensors[1], algorithm=algorithm))
    assert_all_fail(ranks[1:2], "ranks 1 and 3 did not join")
    assert (tensors[0] == 7).all() and tensors[1].isnan().all()


DISAGREEMENTS = {
    "size": (lambda c, t: c.all_reduce(t[:4000]), "4000 elements"),
    "algorithm by size": (lambda c, t: c.all_reduce(t), "2097152 elements"),
    "nothing": (lambda c, t: c.all_reduce(t[:0]), "0 elements"),
    "dtype": (lambda c, t: c.all_reduce(t[:4096].view(torch.float16)), "torch.float16"),
    "op": (lambda c, t: c.all_reduce(t[:4096], "max"), "op='max'"),
    "algorithm": (lambda c, t: c.all_reduce(t[:4096], algorithm="ring"), "algorithm='ring'"),
    "policy": (lambda c, t: c.all_reduce(t[:4096], overflow="scale"), "overflow='scale'"),
    "norm": (lambda c, t: c.all_reduce(t[:4096], norm=wl.Norm.rms(None, 1e-5)), "a norm of width 4096"),
    "collective": (lambda c, t: c.broadcast(t[:4096], 1), "broadcast"),
    "barrier": (lambda c, t: c.barrier(), "barrier"),
}


@pytest.mark.parametrize("kind", DISAGREEMENTS)
def test_ranks_that_disagree_get_both_calls_and_no_sum(local, kind):
    ranks, (odd_call, words) = local(3, timeout=1000), DISAGREEMENTS[kind]
    tensors = ones(ranks, 1 << 21)
    each(ranks, lambda c: odd_call(c, tensors[2]) if c.rank == 2 else c.all_reduce(tensors[c.rank][:4096]))
    assert_all_fail(ranks, words)
    assert_all_fail(ranks[:2], r"called all_reduce\(4096 elements of torch.bfloat16.*but rank 2 called")
    assert tensors[0][:4096].isnan().all() and (tensors[0][4096:] == 1).all()


def test_splits_that_disagree(local):
    ranks = local(3, timeout=1000)
    sent, received = ones(ranks, 24), ones(ranks, 24)
    each(ranks, lambda c: c.all_to_all(received[c.rank], sent[c.rank], [8, 8, 8], [8, 8, 8] if c.rank else [8, 7, 9]))
    assert_all_fail(ranks[1:2], "rank 1 expected 8 elements from rank 0, which sent 7")
    assert_all_fail(ranks, "rank")
    assert all(tensor.isnan().all() for tensor in received)


@pytest.mark.parametrize("captured", [False, True])
def test_leaving_the_block_raises_the_last_call_s_fault(local, captured):
    first, _ = local(2, timeout=0.2)
    gathered, counts = torch.zeros(3, 4, dtype=torch.int64, device="cuda").split([2, 1])
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with pytest.raises(wl.CommunicatorError, match="rank 1 did not join"), first:
        with torch.cuda.graph(graph, stream=first.stream) if captured else torch.cuda.stream(first.stream):
            first.all_gather(gathered, counts)
        if captured:
            with torch.cuda.stream(side):
                graph.replay()
    with pytest.raises(RuntimeError, match="closed"):
        first.check()


def test_a_graph_replayed_beside_another_call_is_caught(local):
    ranks = local(2, timeout=2)
    tensors, graph, side = ones(ranks), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=side):
        ranks[0].all_reduce(tensors[0])
    for stream in (side, ranks[0].stream):
        with torch.cuda.stream(stream):
            graph.replay() if stream is side else ranks[0].barrier()
    torch.cuda.synchronize()
    assert_all_fail(ranks[:1], "rank 0 ran two collectives at once")


def test_a_stream_that_would_hang_is_refused(local):
    ranks = local(2)
    tensors = ones(ranks)
    for stream in (torch.cuda.default_stream(), ranks[1].stream):
        with pytest.raises(ValueError, match=r"rank\.stream"), torch.cuda.stream(stream):
            ranks[0].all_reduce(tensors[0])
    each(ranks, lambda rank: rank.all_reduce(tensors[rank.rank]))
    assert (tensors[0] == 2).all()


@pytest.mark.parametrize("sms", [None, 16])
def test_one_thread_may_finish_a_rank_before_it_starts_the_next(local, sms):
    """With kernels that have never run, new memory, and every collective."""
    ranks = local(8, sms)
    small, large, strided = ones(ranks), ones(ranks, 1 << 22), ones(ranks, 999, torch.float16)

    def program(comm):
        gathered, norm = comm.empty(8, 4096, dtype=torch.bfloat16), wl.Norm.rms(None, 0.0)
        for algorithm in ALGORITHMS:
            comm.all_reduce(large[comm.rank], "avg", algorithm=algorithm, overflow="scale")
            comm.all_reduce(strided[comm.rank][::2], algorithm=algorithm)
        comm.all_gather(gathered, small[comm.rank])
        comm.all_to_all(swapped := comm.empty(8, 4096, dtype=torch.bfloat16), gathered)
        comm.reduce_scatter(small[comm.rank], swapped)
        comm.broadcast(comm.empty(1 << 26, dtype=torch.uint8))
        comm.barrier()
        return comm.all_reduce(small[comm.rank], norm=norm).normed

    normed = each(ranks, program)
    for rank in ranks:
        rank.check()
        at = rank.rank
        assert (large[at] == 1).all() and (small[at] == 64).all() and (normed[at] == 1).all()
        assert strided[at][:4].tolist() == [512, 1, 512, 1]


def test_two_sets_of_ranks_on_the_same_groups_do_not_queue_behind_each_other(local):
    first, second = local(2, 16, timeout=2), local(2, 16, timeout=2)
    ranks = [first[0], second[1], second[0], first[1]]
    assert len({rank.stream.cuda_stream for rank in ranks}) == 4
    tensors = dict(zip(ranks, ones(ranks, 256), strict=True))
    each(ranks, lambda rank: rank.all_reduce(tensors[rank]))
    for rank in ranks:
        rank.check()
        assert (tensors[rank] == 2).all()


@pytest.mark.parametrize("rows", [1, 64, 2048])
def test_early_ranks_leave_room_for_a_late_rank_s_products(local, rows):
    ranks = local(8, workspace_bytes=16 << 20)
    x, weight = torch.ones(rows, 1024, device="cuda").half(), torch.eye(1024, device="cuda").half()
    wl.linear(x, weight)

    def layers(comm):
        hidden = x
        for _ in range(5):
            comm.all_reduce(hidden := wl.linear(hidden, weight, constant_weight=True), "avg")
        return hidden

    results = each(ranks, layers)
    for rank, result in zip(ranks, results, strict=True):
        rank.check()
        assert (result == 1).all()


def test_new_threads_and_side_streams(local):
    ranks = local(3)
    tensors, sides = ones(ranks), [torch.cuda.Stream() for _ in ranks]
    torch.cuda._sleep(1), tensors[0].mul_(1), torch.cuda.synchronize()

    def work(comm):
        with torch.cuda.stream(comm.stream):
            torch.cuda._sleep(20_000_000)
            tensors[comm.rank].mul_(2)
            comm.all_reduce(tensors[comm.rank])
        with torch.cuda.stream(sides[comm.rank]):  # ordered after the last call by the communicator alone
            comm.all_reduce(tensors[comm.rank])

    threads = [threading.Thread(target=work, args=(rank,)) for rank in ranks]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    torch.cuda.synchronize()
    assert all((tensor == 18).all() for tensor in tensors)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_waits_for_a_predecessor_that_signals_early(local, algorithm):
    ranks = local(2)
    tensors = ones(ranks)
    writers = [late_writer(tensor) for tensor in tensors]
    each(ranks, lambda rank: writers[rank.rank]())  # no kernel may load while a rank waits
    each(ranks, lambda rank: (writers[rank.rank](), rank.all_reduce(tensors[rank.rank], algorithm=algorithm)))
    assert all((tensor == 2).all() for tensor in tensors)


def test_a_graph_outlives_its_communicator():
    ranks = wl.local_ranks(2, workspace_bytes=1 << 20, timeout=5)
    tensors, streams = ones(ranks), [rank.stream for rank in ranks]
    graphs = [torch.cuda.CUDAGraph() for _ in ranks]
    for at, graph in enumerate(graphs):
        with torch.cuda.graph(graph, stream=streams[at]):
            ranks[at].all_reduce(tensors[at])
    del ranks
    gc.collect(), torch.cuda.empty_cache()
    canaries = [torch.zeros(2 << 20, dtype=torch.uint8, device="cuda") for _ in range(16)]
    torch.cuda.synchronize()
    for graph, stream in zip(graphs, streams, strict=True):
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert (tensors[0] == 2).all() and not any(canary.any() for canary in canaries)


@pytest.mark.heavy
@pytest.mark.parametrize("algorithm", ["two_shot", "ring"])
def test_offsets_past_32_bits(local, algorithm):
    ranks = local(2, workspace_bytes=64 << 20)
    tensors = [
        ranks[0].empty(2**31 + 2**20, dtype=torch.bfloat16),
        torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device="cuda"),
    ]
    for tensor in tensors:
        tensor.fill_(1)[-1] = 3
    each(ranks, lambda rank: rank.all_reduce(tensors[rank.rank], algorithm=algorithm))
    for tensor in tensors:
        assert tensor[-1] == 6 and tensor[:-1].min() == 2 == tensor[:-1].max()

"""Properties of the collectives' plans, on seeded random calls. Needs no GPU."""

import itertools
import math
import random

import pytest
import torch

import warploom as wl
from warploom.comm import call as facts, faults, tuning
from warploom.comm.call import Call
from warploom.comm.kernels import plan, workspace
from warploom.comm.kernels.plan import CONTIGUOUS, CommContext, Layouts, Strides
from warploom.comm.kernels.workspace import Workspace
from warploom.runtime.checks import MAX_EXTENT

WORLDS, VECTOR, LINE = range(2, 9), 16, 8  # bytes; vectors
STRIDED = Strides(2, ((7, 64), (3, 1000)))


def any_call(rng):
    collective = rng.choice(facts.COLLECTIVES + ("all_reduce",) * 4)
    if collective != "all_reduce":
        return Call(collective, rng.choice(facts.REDUCIBLE if collective == "reduce_scatter" else facts.DTYPES))
    options = map(rng.choice, (facts.REDUCIBLE, facts.OPS, facts.ALGORITHMS, facts.OVERFLOWS, (False, True)))
    return Call(collective, *options, width=rng.choice([0, 0, 1, 77, 4096, 50_001]))


def any_context(rng):
    sms, shares_sms = rng.choice([(132, False), (132, True), (114, True), (78, True), (78, False), (8, False)])
    return CommContext(Workspace(rng.choice([1, 64]) << 20, rng.choice(WORLDS)), sms, shares_sms)


def any_layouts(rng):
    flags = [rng.random() < 0.5 for _ in range(4)]
    return Layouts(tuple(rng.choices([None, CONTIGUOUS, STRIDED], k=6)), *flags[:2], tuple(flags[2:]))


def draws(count):
    rng = random.Random(count)
    for _ in range(count):
        yield rng, any_call(rng), int(2 ** rng.uniform(0, 34)) - 1, any_context(rng)


def launches(call, nbytes, layouts, context):
    return list(plan.launches(call, plan.count_blocks(call, nbytes, context), layouts, context))


def test_ranks_run_the_same_loaded_kernels_on_the_same_grids_whatever_their_layouts():
    for rng, call, nbytes, context in draws(120):
        other = context._replace(
            rank=context.workspace.ranks - 1, seconds=7.0, workspaces=(1 << 40,) * 8, multicast=1 << 41
        )
        mine, theirs = (
            [(each.kernel, each.clusters, each.threads) for each in launches(call, nbytes, any_layouts(rng), where)]
            for where in (context, other)
        )
        assert mine == theirs
        loaded = plan.every_launch(context, (call.algorithm,) if call.algorithm else ())
        assert {kernel for kernel, *_ in mine} <= {each.kernel for each in loaded}


def test_all_to_all_s_grid_does_not_depend_on_what_one_rank_sends():
    for _, _, nbytes, context in draws(50):
        assert plan.count_blocks(Call("all_to_all"), nbytes, context) == plan.count_blocks(
            Call("all_to_all"), 0, context
        )


def test_every_rank_s_blocks_fit_at_once():
    for _, call, nbytes, context in draws(5000):
        blocks = plan.count_blocks(call, nbytes, context)
        assert 1 <= blocks <= workspace.MAX_BLOCKS
        assert blocks * (context.workspace.ranks if context.shares_sms else 1) <= context.sms


def test_a_pre_barrier_goes_ahead_exactly_where_early_ranks_would_take_over_half_the_gpu():
    seen = set()
    for _, call, nbytes, context in draws(300):
        *ahead, main = launches(call, nbytes, Layouts(), context)
        gated = context.shares_sms and main.clusters * (context.workspace.ranks - 1) > context.sms // 2
        expected = [("barrier", 1)] * gated + [("amax", main.clusters)] * (call.overflow == "scale")
        assert [(each.kernel.name, each.clusters) for each in ahead] == expected
        seen.add((gated, call.overflow == "scale"))
    assert len(seen) == 4


def test_blocks_divide_a_message_at_whole_rows_and_vectors():
    for _, call, _, _ in draws(500):
        assert plan.grain(call) % VECTOR == 0 == plan.grain(call) % (max(call.width, 1) * call.dtype.itemsize)


@pytest.mark.parametrize("ranks", WORLDS)
def test_the_workspace_s_regions_are_apart_and_none_is_empty(ranks):
    rng, ring_parts = random.Random(ranks), 2 * plan.SLICES * 2  # slots, each of two planes for fp32 partial sums
    sizes = [workspace.MIN_BYTES, workspace.DEFAULT_BYTES, workspace.MAX_BYTES]
    sizes += [int(2 ** rng.uniform(20, 32)) // 512 * 512 for _ in range(40)]
    messages = workspace.HALVES * workspace.MAX_BLOCKS * ranks * workspace.MESSAGE_BYTES
    assert workspace.MESSAGES_AT + messages <= workspace.LAMPORT_AT
    for nbytes, blocks in itertools.product(sizes, range(1, workspace.MAX_BLOCKS + 1)):
        space = Workspace(nbytes, ranks)
        lamport, staging = space.block_lamport(blocks), space.block_staging(blocks)
        assert lamport >= LINE and blocks * lamport <= space.lamport_vectors
        assert workspace.LAMPORT_AT + workspace.HALVES * ranks * space.lamport_vectors * VECTOR <= space.staging_at
        assert space.staging_at + blocks * staging * VECTOR <= nbytes
        assert space.staging_at % (LINE * VECTOR) == lamport % LINE == staging % (ranks * LINE) == 0
        assert staging >= max(ranks, ring_parts) * LINE


def test_a_prepared_workspace():
    space, memory = Workspace(1 << 20, 3), torch.full((1 << 20,), 7, dtype=torch.uint8)
    space.prepare(memory, 2**32 - 1)
    control = memory[: workspace.MESSAGES_AT].view(torch.int64)
    assert control.nonzero().flatten().tolist() == list(range(0, 65 * 16, 16)) and control.max() == 2**32 - 1
    assert (memory[workspace.MESSAGES_AT : space.staging_at] == 0xFF).all()


def test_a_call_s_code_gives_the_call_back():
    for rng, call, _, _ in draws(2000):
        call = call._replace(
            pre_barrier=rng.random() < 0.5, root=rng.randrange(8), width=rng.choice([call.width, MAX_EXTENT])
        )
        assert Call.of_code(call.code()) == call and 0 <= call.code() < 2**63


def test_reports_become_errors():
    def told(fault, reporter, culprits, *evidence):
        flag = faults.FAULTS[fault] << 16 | reporter << 8 | culprits
        return str(faults.from_report([flag, *(evidence or [0] * 5)], 0, 2.0, local=False))

    summed, swapped = Call("all_reduce", torch.float16, algorithm="ring").code(), Call("all_to_all").code()
    assert "ranks 1, 2 and 7 did not join a collective within 2 s" in told("ABSENT", 0, 0b10000110)
    assert "rank 2 stopped in the middle of a collective, and rank 7 waited 2 s" in told("STALLED", 7, 0b100)
    assert "rank 3 ran two collectives at once" in told("OVERLAPPED", 3, 0b1000)
    assert "see rank 2's error" in told("DISAGREED", 2, 0b10)
    assert "rank 0 expected 4 elements from rank 1, which sent 5" in told("DISAGREED", 0, 2, swapped, 4, swapped, 5, 1)
    both = told("DISAGREED", 0, 2, summed, 8, Call("barrier").code(), 0, 1)
    assert "all_reduce(4 elements of torch.float16, op='sum', algorithm='ring'), but rank 1 called barrier()" in both


def test_strides_reach_the_elements_that_torch_does():
    rng = random.Random(0)
    for _ in range(400):
        shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 5))]
        base = torch.arange(math.prod(shape), dtype=rng.choice([torch.int16, torch.int64])).view(shape)
        view = base[tuple(slice(rng.randrange(n) * rng.randint(0, 1), None, rng.choice([1, 1, 2])) for n in shape)]
        view = view.permute(rng.sample(range(len(shape)), len(shape))) if rng.random() < 0.5 else view
        view = view[..., None].expand(*view.shape, 2) if rng.random() < 0.2 else view
        strides, size, reached = Strides.of(view), view.element_size(), []
        for byte in range(0, view.nbytes, size):  # as `locate` does, in tensor.cuh
            index, address = divmod(byte, strides.run if strides.axes else view.nbytes)
            for count, stride in strides.axes:
                index, within = divmod(index, count)
                address += within * stride
            reached.append(view.storage_offset() + address // size)
        assert reached == view.flatten().tolist()
        assert (strides == CONTIGUOUS) == view.is_contiguous()


def _choosing(ranges):
    comm = object.__new__(wl.Communicator)
    comm._ranges = ranges
    return comm._choose


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_auto_takes_what_the_planner_predicts_to_be_fastest(ranks):
    allowed = facts.ALGORITHMS[:3], facts.ALGORITHMS
    ranges = [tuning.predicted("NVIDIA H100 80GB HBM3", ranks, names) for names in allowed]
    choose, edges = _choosing(ranges), [edge + more for each in ranges for edge, _ in each[:-1] for more in (0, 1)]
    assert edges and choose(0) == "one_shot"
    for nbytes in (16, 1 << 20, 1 << 34, *edges):
        best = wl.planner.predict("all_reduce", nbytes, system="h100-sxm", gpus=ranks, library="warploom")
        assert choose(nbytes) == best.algorithm
        assert choose(nbytes, nvls_serves=False) in (allowed[0] if best.algorithm == "nvls" else [best.algorithm])


@pytest.mark.parametrize("card", ["NVIDIA H100 PCIe", "NVIDIA H100 NVL", "NVIDIA GH200 480GB", "NVIDIA H20", "Unknown"])
def test_auto_has_an_answer_for_every_gpu_and_count(card):
    for ranks in WORLDS:
        for ranges in (tuning.predicted(card, ranks, facts.ALGORITHMS[:3]), tuning.on_one_gpu(ranks)):
            edges, names = zip(*ranges, strict=True)
            assert list(edges) == sorted(edges) and edges[-1] > 2**40 and set(names) <= set(facts.ALGORITHMS[:3])

"""Properties of the plans, and that the kernels follow the pipelines that the checker accepts."""

import random
from collections import defaultdict

import pytest
import torch
from attention_inputs import dense, paged, random_ranges, rope
from pipeline.pipeline_zoo import barrier_events

import warploom as wl
from warploom import pipeline as pl
from warploom.ops.attention.dense import AttentionCall
from warploom.ops.attention.kernels import build, plan, shapes
from warploom.ops.attention.paged import PagedCall
from warploom.runtime.layout import Layout
from warploom.runtime.target import CARDS, H100


def layouts(*shapes, dtype=torch.bfloat16):
    return [Layout.dense(slot, shape, dtype) for slot, shape in enumerate(shapes)]


def dense_problem(batch, kv_heads, ratio, queries, keys, dim):
    heads, cache = kv_heads * ratio, (batch, kv_heads, keys, dim)
    return AttentionCall(*layouts((batch, heads, queries, dim), cache, cache), causal=True)


def random_problem(rng):
    batch, kv_heads, ratio = rng.choice([1, 3, 64]), rng.choice([1, 3, 8, 12]), rng.choice([1, 2, 4, 7, 16, 71])
    queries, keys = rng.choice([1, 2, 9, 60, 500, 9000]), rng.choice([0, 1, 130, 5000, 70000])
    return dense_problem(batch, kv_heads, ratio, queries, keys, rng.randrange(32, 257, 8))


@pytest.mark.parametrize("seed", range(4))
def test_a_plan_is_one_wave_with_scratch_of_bounded_size(seed):
    rng = random.Random(seed)
    for _ in range(100):
        problem, target = random_problem(rng), rng.choice(list(CARDS.values()))
        (launch,), scratch_bytes = plan.plan_dense(problem, target)
        assert 1 <= launch.clusters <= target.sms
        assert scratch_bytes <= 18 << 20


@pytest.mark.parametrize("seed", range(4))
def test_sections_cover_the_heads_and_workers_divide_them(seed):
    rng = random.Random(seed)
    for _ in range(200):
        problem, target = random_problem(rng), rng.choice(list(CARDS.values()))
        (batch, heads, _, dim), kv_heads = problem.q.shape, problem.k.shape[1]
        shape = shapes.tile_shapes(shapes.Head.of(dim, dim), cp_async=False)[-1]
        pack = build._packed_heads(problem, shape)
        blocks, fields = build._whole_tiles(problem, shape, target)
        assert shape.block_m % pack == 0 == heads // kv_heads % pack
        assert (
            (fields["sections"] - 1) * fields["section"]
            < batch * heads // pack
            <= fields["sections"] * fields["section"]
        )
        assert blocks <= build.count_tiles(problem, shape)
        if problem.q.shape[2] <= 60:
            blocks, fields = build._stream_k(problem, shapes.split_shape(shape.head, 64), target, plan.Scratch(9))
            assert blocks % fields["WORKER_BLOCKS"] == 0 == kv_heads % fields["WORKER_BLOCKS"]


def test_the_catalog_has_every_shape_that_a_plan_can_choose():
    rng, known = random.Random(0), set(shapes.every_shape())
    assert {plan._dense_shape(random_problem(rng), H100) for _ in range(500)} <= known


def test_more_steps_than_a_kernel_can_count_are_refused():
    q, pages = layouts((1 << 16, 8, 128), (9, 256, 1, 128))
    table, lengths = layouts((1 << 16, 1 << 14), (1 << 16,), dtype=torch.int32)
    with pytest.raises(ValueError, match="narrower page_table"):
        plan.plan_paged(PagedCall(q, pages, pages, table, lengths, *[None] * 10), H100)


def test_a_long_packed_prompt_is_not_taken_for_so_many_sequences():
    q, pages = layouts((1 << 17, 40, 128), (1 << 13, 16, 40, 128))
    table, lengths, starts = layouts((1, 1 << 13), (1,), (2,), dtype=torch.int32)
    problem = PagedCall(q, pages, pages, table, lengths, starts, *[None] * 9)
    assert len(plan.plan_paged(problem, H100).launches) == 2


def assert_blocks_follow_their_models(launch):
    blocks = defaultdict(lambda: defaultdict(list))
    for event in launch.events:
        value = {"wait": event.value, "arrive": (event.value,), "expect": ()}[event.kind]
        blocks[event.block][event.role].append((event.kind, event.barrier, event.slot, value))
    assert blocks and not launch.dropped
    for traced in blocks.values():
        steps = []
        for _, barrier, _, _ in traced["Consumer warp 0"]:
            if barrier == "WorkTiles full":
                steps.append(0)
            elif barrier == "Values full":
                steps[-1] += 1
        assert steps.pop() == 0
        for events in traced.values():  # the sentinel that ends a block's work is only published and seen
            last = max(at for at, event in enumerate(events) if event[0] == "wait" and event[1].startswith("WorkTiles"))
            del events[last : last + 1 + (events[last][1] == "WorkTiles empty")]
        protocol = launch.plan.protocol(steps)
        assert pl.check(protocol).ok
        assert traced == {role.name: barrier_events(role.actions) for role in protocol.roles}


def fused(counts):
    call = paged("cuda", [2100, 0, 700, 33] * 12, counts, append=True)
    return wl.paged_attention(**call, rope=rope("cuda", 2100, call["q"].shape[-1]))


CALLS = {
    "order barrier": lambda: wl.attention(
        *dense("cuda", 760, 760, batch=12), key_range=random_ranges("cuda", 1, 760, 760)
    ),
    "queries in registers": lambda: wl.attention(*dense("cuda", 700, 700, batch=12, dim=128), causal=True),
    "heads of 256": lambda: wl.attention(*dense("cuda", 500, 500, batch=12, dim=256), causal=True),
    "values of 512": lambda: wl.attention(*dense("cuda", 500, 500, batch=12, dim=512), causal=True),
    "latent": lambda: wl.paged_attention(**paged("cuda", [2100, 0, 700, 33] * 12, value_dim=512, latent=True)),
    "decode": lambda: fused(None),
    "varlen": lambda: fused([1, 0, 600, 20] * 12),
}


@pytest.mark.gpu
@pytest.mark.parametrize("call", CALLS)
def test_every_warp_does_what_its_model_does(call):
    with pl.trace(blocks=3) as trace:
        CALLS[call]()
    assert trace.launches
    for launch in trace.launches:
        assert_blocks_follow_their_models(launch)

"""Layouts, where their groups land, and a step's memory, exchanges and time."""

import itertools
from dataclasses import replace

import pytest
from plan_helpers import DENSE, MIXTURE

from warploom.planner import decoder, load_system, predict, work
from warploom.planner.layouts import Cluster, Group, Layout, possible, why_impossible
from warploom.planner.steps import Estimator
from warploom.planner.systems import Gpu, place
from warploom.planner.work import Workload

H100 = load_system("h100-sxm")
ROOMY = replace(H100, gpu=Gpu(memory_gb=10**6))
LLAMA, MIXTRAL = decoder.parse(DENSE), decoder.parse(MIXTURE)


def estimator(gpus, model=LLAMA, system=ROOMY, library="nccl", **settings):
    workload = Workload(**{"phase": "decode", "batch": 64, "length": 4096} | settings)
    return Estimator(model, workload, Cluster(system, gpus, place(system.domain, gpus).nodes), library)


def step(layout, *args, **settings):
    return estimator(layout.gpus, *args, **settings).step(layout)


def exchanged(found):
    return {(each.parallelism, each.collective, each.nbytes): calls for each, calls in found.exchanges.items()}


@pytest.mark.parametrize("system", ["h100-sxm", "gb200-nvl72"])
def test_a_group_lands_where_the_worst_of_its_kind_does(system):
    system = load_system(system)
    node, domain = system.domain.gpus_per_node, system.domain.gpus_per_node * system.domain.nodes
    for size, stride, blocks in itertools.product((2, 3, 6, 8, 16, 36), (1, 2, 3, 8, 16), (1, 2, 4, 9)):
        gpus, block = size * stride * blocks, size * stride
        if gpus % node:
            continue
        starts = [first + offset for first in range(0, gpus, block) for offset in range(stride)]
        groups = [range(start, start + block, stride) for start in starts]
        nodes, domains = (max(len({rank // unit for rank in ranks}) for ranks in groups) for unit in (node, domain))
        site = Cluster(system, gpus, gpus // node).site(Group(size, stride))
        found = place(site.system.domain, site.gpus, site.nodes)
        # A placement is even, so it keeps the nodes of the fullest domain: 16 over 5 domains count as 4 in each.
        assert (found.gpus, found.nodes) == (size, nodes)
        assert found.domains == -(-nodes // -(-nodes // domains)), (size, stride, blocks)


def test_groups_of_a_node_share_its_network():
    system = replace(H100, network=replace(H100.network, domain_bandwidth=100))
    cluster = Cluster(system, 64, 8)
    limits = [cluster.site(group).system.network.domain_bandwidth for group in (Group(64), Group(16, 4), Group(8, 8))]
    assert limits == [100, 25, 12.5]
    assert (cluster.site(None).nodes, Cluster(system, 8, 1).site(None).nodes) == (2, 1)


@pytest.mark.parametrize(("model", "gpus"), [(LLAMA, 24), (MIXTRAL, 16)])
def test_every_possible_layout_is_listed_once(model, gpus):
    counts = [each for each in range(1, gpus + 1) if gpus % each == 0]
    every = itertools.starmap(Layout, itertools.product(counts, counts, counts, counts, (False, True)))
    expected = [each for each in every if each.gpus == gpus and not why_impossible(model, each, 8)]
    assert sorted(possible(model, gpus, 8)) == sorted(expected) != []


def test_inference_memory_is_the_weights_and_the_cache():
    whole, token = 2 * LLAMA.parameters(), 80 * 2 * 8 * 128 * 2
    assert step(Layout()).memory[:2] == (whole, 64 * 4096 * token)
    assert step(Layout(4, 2, 2)).memory[:2] == (whole / 8, 32 * 4096 * token / 8)
    assert step(Layout(16)).memory.kv_cache == step(Layout(8)).memory.kv_cache  # a KV head is not cut
    tables = 2 * 2 * 128256 * 8192
    assert step(Layout(), weight_bits=4, kv_bits=8).memory[:2] == ((whole - tables) / 4 + tables, 32 * 4096 * token)
    assert step(Layout(), decoder.parse(DENSE | {"sliding_window": 100})).memory.kv_cache == 64 * 100 * token


def test_a_latent_cache_is_whole_on_every_gpu():
    latent = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    assert step(Layout(8), decoder.parse(DENSE | latent)).memory.kv_cache == 64 * 4096 * 80 * 576 * 2


def test_training_takes_eighteen_bytes_a_weight_until_the_optimizer_is_sharded():
    def state(**settings):
        memory = step(Layout(data=4), phase="train", **settings).memory
        return (sum(memory) - memory.activations) / LLAMA.parameters()

    assert (state(shard_optimizer=False), state()) == (18, 6 + 12 / 4)


def test_saved_activations_follow_the_layout():
    gpt = decoder.parse({"n_embd": 1024, "n_layer": 8, "n_head": 16, "vocab_size": 1})

    def saved(layout, **settings):
        """In bytes, for each hidden value of one sequence."""
        found = step(layout, gpt, phase="train", micro_batch=1, **settings)
        return round(found.memory.activations / (4096 * 1024), 1)

    assert saved(Layout()) == 8 * 32
    assert (saved(Layout(4)), saved(Layout(4, sequence=True))) == (8 * (8 + 24 / 4), 8 * 32 / 4)
    assert saved(Layout(pipeline=4)) == 8 * 32  # the first stage holds as many micro-batches as there are stages
    assert saved(Layout(), recompute=True) == 8 * 2 + 32


def test_micro_batches_shrink_to_fit_unless_they_were_given():
    settings = {"phase": "train", "length": 2048}
    two = step(Layout(8, 4), **settings)
    tight = replace(H100, gpu=Gpu(memory_gb=sum(two.memory) / 2**30))
    assert (two.micro_batch, step(Layout(8, 4), system=tight, **settings).micro_batch) == (2, 1)
    with pytest.raises(ValueError, match="does not fit"):
        step(Layout(8, 4), system=tight, micro_batch=2, **settings)


@pytest.mark.parametrize("library", ["nccl", "warploom"])
def test_a_decode_step_pays_what_predict_says_for_two_sums_a_layer(library):
    def paid(**choice):
        sums = predict("all_reduce", 64 * 8192 * 2, system=H100, gpus=8, **choice).microseconds
        return 161 * sums + predict("all_gather", 64 * 128256 * 2, system=H100, gpus=8, **choice).microseconds

    made = estimator(8, library=library)
    best, ring = made.step(Layout(8)), made.step(Layout(8), ring_only=True)
    assert (best.communicating, ring.communicating) == pytest.approx((paid(library=library), paid(algorithm="ring")))
    assert best.computing == ring.computing


def test_one_sequence_is_bound_by_memory_and_a_long_prompt_by_arithmetic():
    reading = 2 * LLAMA.parameters() / (work.MEMORY_RATE * 3350e3)
    assert step(Layout(), batch=1, length=1).microseconds == pytest.approx(reading, rel=0.02)
    made = estimator(1, phase="prefill")
    assert work.ATTENTION_RATE < made.mfu(made.step(Layout())) < work.GEMM_RATE


def test_only_the_experts_that_get_a_token_are_read():
    def read(batch):
        return step(Layout(), MIXTRAL, batch=batch, length=1).microseconds * work.MEMORY_RATE * 3350e3 / 2

    assert read(1) == pytest.approx(MIXTRAL.parameters(active=True), rel=0.1)
    assert read(64) == pytest.approx(MIXTRAL.parameters(), rel=0.05)


def test_replicas_communicate_only_in_training():
    for phase in ("decode", "prefill"):
        found = step(Layout(data=8), phase=phase)
        assert (found.communicating, found.microseconds) == (0, step(Layout(), phase=phase, batch=8).microseconds)
    count = LLAMA.parameters()
    sharded, whole = (exchanged(step(Layout(data=8), phase="train", shard_optimizer=on)) for on in (True, False))
    assert sharded == {("data", "reduce_scatter", 4 * count): 1, ("data", "all_gather", 2 * count): 1}
    assert whole == {("data", "all_reduce", 4 * count): 1}


@pytest.mark.parametrize(("recompute", "passes"), [(False, 2), (True, 3)])
def test_sequence_parallelism_swaps_each_sum_for_its_halves(recompute, passes):
    plain, split = (step(Layout(8, sequence=on), phase="train", batch=1, recompute=recompute) for on in (False, True))
    nbytes, calls = 4096 * 8192 * 2, 160 * passes + 2
    assert exchanged(plain) == {("tensor", "all_reduce", nbytes): calls}
    assert exchanged(split) == {("tensor", name, nbytes): calls for name in ("reduce_scatter", "all_gather")}
    assert split.computing < plain.computing


def test_experts_beyond_a_tensor_group_cost_two_all_to_alls_a_layer():
    spread = step(Layout(2, 1, 4, expert=8), MIXTRAL)
    assert exchanged(spread)["expert", "all_to_all", 16 * 2 * 4096 * 2 // 2] == 64
    assert spread.memory.weights == step(Layout(2, 1, 4), MIXTRAL).memory.weights - 32 * 3 * 2 * 3 * 4096 * 14336
    assert {each.parallelism for each in step(Layout(8, expert=8), MIXTRAL).exchanges} == {"tensor"}
    training = step(Layout(2, 1, 16, expert=8), MIXTRAL, phase="train")
    assert {each.group for each in training.exchanges if each.parallelism == "data"} == {Group(16, 2), Group(4, 8)}


def test_a_pipeline_fills_and_drains():
    model = decoder.parse(DENSE | {"vocab_size": 1})  # so that the stages are alike
    one = step(Layout(), model, phase="prefill", batch=1).computing
    found = step(Layout(pipeline=4), model, phase="prefill", batch=12)
    assert (found.computing, found.idle_share) == pytest.approx((one / 4 * (12 + 3), 3 / 15), rel=0.01)


def test_a_pipeline_makes_one_sequence_no_faster_and_many_keep_it_full():
    alone = step(Layout(pipeline=4), batch=1)
    assert (alone.computing, alone.idle_share) == pytest.approx((step(Layout(), batch=1).computing, 0.75))
    assert exchanged(alone) == {("pipeline", "all_gather", 2 * 8192 * 2): 3}
    full = step(Layout(pipeline=4), batch=64)
    assert (full.micro_batch, full.micro_batches) == (16, 4)
    assert full.computing == pytest.approx(step(Layout(), batch=16).computing, rel=0.05)


@pytest.mark.parametrize("count", [1, 3, 7, 32])
def test_stages_hold_every_layer_once(count):
    found = work.stages(decoder.parse(MIXTURE | {"first_k_dense_replace": 3}), count)
    totals = [
        sum(stage.copies * figure(stage) for stage in found) for figure in (lambda s: s.depth, lambda s: s.routed)
    ]
    assert totals == [32, 29] and sum(stage.copies for stage in found) == count


@pytest.mark.parametrize("phase", work.PHASES)
@pytest.mark.parametrize("model", [LLAMA, MIXTRAL], ids=["dense", "mixture"])
def test_a_ranking_is_every_layout_that_fits_fastest_first(model, phase):
    made = estimator(32, model, H100, phase=phase)
    steps, fitting, too_large = made.rank(1000)
    assert all(made.rank(top) == (steps[:top], fitting, too_large) for top in (1, 2, 10)) and fitting == len(steps)
    assert [each.microseconds for each in steps] == sorted(each.microseconds for each in steps)
    assert all(each == made.step(each.layout) and 0 < made.mfu(each) < work.GEMM_RATE for each in steps)
    assert max(sum(each.memory) for each in steps) <= 72 * 2**30
    rest = set(possible(model, 32, 64)) - {each.layout for each in steps}
    assert len(rest) == too_large > 0
    for layout in rest:
        with pytest.raises(ValueError, match="does not fit in memory"):
            made.step(layout)

"""Compute groups: how a card is split, what is planned for a part of it, and where kernels then run."""

import gc
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from traps import sms_of

import warploom as wl
from warploom import pipeline as pl
from warploom.comm import local
from warploom.gemm import cost
from warploom.gemm.tuning import active, file
from warploom.gemm.tuning.entry import Choice, Key
from warploom.ops import fallback
from warploom.ops.linear.plan import describe_problem, record_calls
from warploom.runtime import driver, groups, launch, target as device
from warploom.runtime.plan import dry_run
from warploom.runtime.settings import settings
from warploom.runtime.target import H100
from warploom.torch_private import cuda

EXAMPLE = Path(__file__).parents[2] / "examples" / "split_heads.py"
LINEARS = [(1, 512, 4096), (300, 1024, 768), (2048, 4096, 256)]
WHERE = pl.Kernel(
    "where_am_i",
    """void run(const Arguments& a) {
      __shared__ BlockScratch scratch;
      ThisGrid grid(scratch, a.grid);
      const float blocks = grid.sum(threadIdx.x == 0 ? 1.f : 0.f);  // so all are on the card at once
      int sm;
      asm volatile("mov.u32 %0, %smid;" : "=r"(sm));
      if (threadIdx.x == 0) a.sms[blockIdx.x] = blocks == gridDim.x ? sm : -1;
    }""",
    {"sms": torch.int32},
    threads=512,
    cooperative=True,
)


@pytest.fixture
def folder():
    """In place of an empty cache for each test: these share their kernels."""


def part(sms):
    return H100._replace(sms=sms, grain=8)


@pytest.fixture
def card(monkeypatch):
    """A driver with an H100's rules, whose uneven GPCs leave 15 sets of 8. Returns the contexts that it has made."""
    contexts, streams = [], count(1)

    def split_sms(_, wanted, sms):
        sms += -sms % 8
        made = min(wanted, 15 if sms == 8 else H100.sms // sms)
        return [
            SimpleNamespace(sm=SimpleNamespace(smCount=sms), ids=range(n * sms, (n + 1) * sms)) for n in range(made)
        ]

    for owner, name, value in [
        (driver, "split_sms", split_sms),
        (driver, "green_context", lambda _, sets: contexts.append({sm for each in sets for sm in each.ids})),
        (driver, "green_stream", lambda _: next(streams)),
        (groups, "hopper_gpu", lambda *_: torch.device("cuda", 0)),
        (groups, "describe_gpu", lambda _: H100),
        *((groups, table, {}) for table in ("_splits", "_by_stream", "group_streams")),
        (torch.cuda, "init", lambda: None),
        (torch.cuda, "device", lambda _: torch.no_grad()),
        (torch.cuda, "ExternalStream", lambda raw, _: SimpleNamespace(cuda_stream=raw)),
    ]:
        monkeypatch.setattr(owner, name, value)
    return contexts


@pytest.mark.parametrize(
    "split, sizes",
    [(1, [128]), (2, [64] * 2), (3, [40] * 3), (15, [8] * 15), ([16] * 8, [16] * 8), ((96, 24), [96, 24])],
)
def test_groups_are_disjoint_and_made_once(card, split, sizes):
    made = wl.compute_groups(split)
    assert [group.sms for group in made] == list(map(len, card)) == sizes
    assert all(a.isdisjoint(b) for a, b in combinations(card, 2))
    assert wl.compute_groups(split) == wl.compute_groups(sizes) == made and len(card) == len(sizes)
    assert [sms_of(group.stream.cuda_stream) for group in made] == sizes
    assert sms_of(0) is None


@pytest.mark.parametrize(
    "split, kind, message",
    [
        (16, ValueError, "16 groups, but this GPU makes at most 15, of 8 SMs"),
        (10**30, ValueError, "at most 15"),
        ([16, 12], ValueError, "group of 12 SMs.*multiples of 8"),
        ([128, 8], ValueError, "136 SMs in all, but this GPU has 132"),
        ([120, 8], ValueError, "in sets of 8 this GPU gives only 120"),
        *((split, ValueError, "split .*at least (1|one group)") for split in (0, [], [16, -8])),
        *((split, TypeError, "split must be a whole number") for split in (2.0, True, "2", None, [16.0])),
    ],
)
def test_impossible_splits(card, split, kind, message):
    with pytest.raises(kind, match=message):
        wl.compute_groups(split)
    assert not card


def test_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="this machine has no GPU"):
        wl.compute_groups(2)


def test_a_device_argument_gets_its_index_or_is_refused(monkeypatch):
    for name, answer in ("is_available", True), ("device_count", 2), ("current_device", 1):
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    found = [str(device.checked_device(given)) for given in (None, "cuda", "cuda:0", "cpu:0")]
    assert found == ["cuda:1", "cuda:1", "cuda:0", "cpu"]
    for given in "cuda:2", "meta":
        with pytest.raises(ValueError, match=f"2 GPUs, not {given}"):
            device.hopper_gpu(given, "compute groups")
    with pytest.raises(RuntimeError, match="only on a Hopper GPU, but the tensors are on cpu"):
        device.hopper_gpu("cpu", "compute groups")


def test_a_borrowed_stream_is_lent_again_once_its_owner_has_gone(card):
    (group,), first, second = wl.compute_groups([16]), torch.nn.ReLU(), torch.nn.ReLU()
    lent = [groups.borrow_stream(group.stream, owner).cuda_stream for owner in (first, second)]
    assert len({group.stream.cuda_stream, *lent}) == 3 and sms_of(lent[0]) == 16
    del first
    gc.collect()
    assert groups.borrow_stream(group.stream, second).cuda_stream == lent[0]
    assert groups.borrow_stream(SimpleNamespace(cuda_stream=0), second) is None


def test_each_set_of_local_ranks_has_streams_of_its_own(card):
    groups_own = {group.stream.cuda_stream for group in wl.compute_groups([16, 16])}
    owners = torch.empty(1), torch.empty(1)
    lent = [stream.cuda_stream for owner in owners for stream in local._streams(2, 16, None, owner)]
    assert len({*groups_own, *lent}) == 6 and {sms_of(stream) for stream in lent} == {16}
    with pytest.raises(ValueError, match="sms is 12, for each of 2 ranks: that split asks for a group of 12 SMs"):
        local._streams(2, 12, None, owners[0])


def layers(where):
    """Calls of each operator that sizes its grid."""

    def random(*shape):
        return torch.randn(shape, device=where, dtype=torch.bfloat16)

    table, lengths = torch.arange(120, device=where).view(3, 40), torch.tensor([640, 1, 333], device=where)
    return [
        *((wl.linear, (random(m, k), random(n, k) * k**-0.5), {}) for m, n, k in LINEARS),
        (wl.attention, (random(2, 8, 700, 128), random(2, 2, 700, 128), random(2, 2, 700, 128)), {"causal": True}),
        (
            wl.paged_attention,
            (random(3, 16, 128), random(120, 16, 8, 128), random(120, 16, 8, 128), table, lengths),
            {},
        ),
    ]


def fits(planned, sms):
    blocks_per_sm = planned.pipeline.pipeline._blocks_per_sm
    return 1 <= planned.clusters <= part(sms).resident_clusters(planned.cluster_blocks, blocks_per_sm)


def test_a_call_is_planned_for_its_streams_group_and_remembered_apart(monkeypatch):
    """From 8 SMs to 128, and then again, with the whole card's stream between."""
    current, calls = [0], layers("cpu")
    monkeypatch.setattr(fallback, "has_kernel", lambda *_, **__: True)
    monkeypatch.setattr(launch.Runner, "run", lambda runner, *_: runner)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 0)
    monkeypatch.setattr(cuda, "current_raw_stream", lambda _: current[0])
    monkeypatch.setattr(device, "describe_gpu", lambda _: H100)
    for sms in range(8, 129, 8):
        monkeypatch.setitem(device.group_streams, sms, part(sms))

    def runners(stream):
        current[0] = stream
        return [operator(*inputs, **options) for operator, inputs, options in calls]

    def plan_them():
        whole, by_size = runners(0), {sms: runners(sms) for sms in range(8, 129, 8)}
        assert runners(0) == whole and all(runners(sms) == first for sms, first in by_size.items())
        assert all(fits(runner.plan.launches[-1], sms) for sms, each in by_size.items() for runner in each)
        assert not any(fits(runner.plan.launches[-1], 8) for runner in whole)

    with ThreadPoolExecutor(1) as thread:  # whose remembered plans go with it
        thread.submit(plan_them).result()


def test_the_cards_tuning_file_is_neither_applied_to_a_group_nor_reported(monkeypatch, tmp_path, recwarn):
    with dry_run(H100, every_size=False), record_calls() as calls:
        wl.linear(*(torch.empty(512, 512, dtype=torch.bfloat16, device="meta") for _ in range(2)))
    problem = describe_problem(calls[0])
    monkeypatch.setattr(settings, "tuning", tmp_path / "tuning.json")
    file.update(settings.tuning, H100, {Key.of(problem): Choice.of(cost.choose(problem, H100))})
    assert active.tuned_tiling(problem, H100) and active.tuned_tiling(problem, part(64)) is None
    assert not recwarn


def test_the_probe_compiles_cleanly():
    assert WHERE.compile() == []


def test_the_examples_shares_add_up():
    example = SimpleNamespace(**runpy.run_path(EXAMPLE))
    inputs = example.make_inputs("cpu", tokens=8)
    parts, whole = [example.layer(*share).float() for share in example.split(*inputs)], example.layer(*inputs)
    assert example.agrees(sum(parts), whole) and not example.agrees(sum(parts[1:]), whole)


@pytest.mark.gpu
def test_the_example_runs():
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=120)
    assert done.stdout.count("True\n") == 2, done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("split", [2, [16] * 8, [64, 8, 24]], ids=str)
def test_kernels_stay_on_their_groups_sms_and_a_cooperative_grid_fills_them(split):
    used, whole = [], WHERE.resident_blocks()
    for group in wl.compute_groups(split):
        with torch.cuda.stream(group.stream):
            blocks = WHERE.resident_blocks()
            assert blocks * device.describe_gpu(0).sms == whole * group.sms
            eager, replayed = torch.full((2, blocks), -1, dtype=torch.int32, device="cuda")
            with pytest.raises(ValueError, match=f"at most {blocks}"):
                WHERE(blocks + 1, sms=eager)
            WHERE(blocks, sms=eager)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=group.stream):
                WHERE(blocks, sms=replayed)
            graph.replay()
            WHERE.check()
            used.append(set(eager.tolist()))
            assert len(used[-1]) == group.sms and -1 not in used[-1] and set(replayed.tolist()) == used[-1]
    assert all(a.isdisjoint(b) for a, b in combinations(used, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("split", [[16] * 8, [64, 8]], ids=str)
def test_operators_side_by_side_and_captured(split, monkeypatch):
    calls, made, launched, call = layers("cuda"), wl.compute_groups(split), [], driver.Launcher.run

    def spy(launcher, *arguments):
        launched.append((launcher.launch._replace(clusters=launcher.clusters), sms_of(arguments[-1])))
        call(launcher, *arguments)

    def run_all():
        return [operator(*inputs, **options) for operator, inputs, options in calls]

    run_all()  # the whole card's plans come first, and must not be used again
    with monkeypatch.context() as patch:
        patch.setattr(settings, "disable", frozenset({"linear", "attention", "paged_attention"}))
        wanted = run_all()
    torch.cuda.synchronize()
    monkeypatch.setattr(driver.Launcher, "run", spy)
    eager, replayed, graphs = [], [], [torch.cuda.CUDAGraph() for _ in made]
    for group, graph in zip(made, graphs, strict=True):
        with torch.cuda.graph(graph, stream=group.stream):
            replayed.append(run_all())
    for group, graph in zip(made, graphs, strict=True):
        with torch.cuda.stream(group.stream):
            graph.replay()
            eager.append(run_all())
    torch.cuda.synchronize()
    assert len(launched) == 2 * len(made) * len(calls) and all(fits(*each) for each in launched)
    for results, again in zip(eager, replayed, strict=True):
        assert all(map(torch.equal, results, again))
        torch.testing.assert_close(results, wanted, atol=2**-7, rtol=2**-7)  # a step of bf16, at 1 and beyond

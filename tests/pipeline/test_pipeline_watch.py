"""Trace mode holds the kernels to their models, and debug mode explains a hang."""

import contextlib
import json

import pytest
import torch
from pipeline_zoo import EVERYTHING, assert_follows_model, everything_kernel, example
from ranks import Ranks

import warploom as wl
from warploom import pipeline as pl
from warploom.gemm import candidates, cost
from warploom.ops import dispatch
from warploom.pipeline.watch import Event, Trace, TracedLaunch, watched
from warploom.runtime.compiler import compile_kernel
from warploom.runtime.plan import dry_run
from warploom.runtime.target import H100


@pytest.mark.parametrize("rows", [1, 4096])
def test_only_a_watched_build_holds_any_of_the_modes(rows):
    x, weight = (torch.empty(n, 4096, dtype=torch.half, device="meta") for n in (rows, 4096))
    with dry_run(H100, every_size=False) as kernels:
        wl.linear(x, weight)
    (kernel,) = kernels
    assert b"warploom_watch" not in compile_kernel(kernel).cubin
    assert b"warploom_watch" in compile_kernel(watched(kernel)).cubin


def test_a_trace_saves_as_a_timeline(tmp_path):
    trace = Trace()
    events = [
        Event(1, "Loader", "wait", "Part empty", 2, 1, 9, 5000, 7500),
        Event(1, "Math warp 0", "arrive", "Part empty", 2, 0, 9, 7000, 7000),
    ]
    trace.launches.append(TracedLaunch("everything", EVERYTHING.plan(), events, 0))
    trace.save(tmp_path / "trace.json")
    *names, wait, arrive = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [entry["args"]["name"] for entry in names] == ["everything, block 1", "Loader", "Math warp 0"]
    assert (wait["name"], wait["ph"], wait["ts"], wait["dur"], wait["tid"]) == (
        "wait Part empty",
        "X",
        0,
        2.5,
        names[1]["tid"],
    )
    assert (arrive["ph"], arrive["ts"], arrive["args"]["step"], arrive["tid"]) == ("i", 2, 9, names[2]["tid"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k", "kind"),
    [(3, 20000, 1400, "plain"), (3, 256, 2048, "norm"), (5, 130, 1001, "plain"), (300, 500, 1001, "plain"),
     (250, 384, 1400, "constant"), (2000, 4800, 600, "plain")],
)  # fmt: skip
def test_every_gemm_tiling_does_what_its_model_does(monkeypatch, m, n, k, kind):
    x, weight = (torch.randn(rows, k, device="cuda").half() for rows in (m, n))
    options = {"norm": wl.Norm.rms(None, 1e-5) if kind == "norm" else None, "constant_weight": kind == "constant"}
    choices = []

    def run(choose):
        monkeypatch.setattr(cost, "choose", choose)
        dispatch._cache.runners.clear()
        return wl.linear(x, weight, **options)

    run(lambda problem, device: choices.extend(candidates.tilings(problem, device)) or choices[0])
    for tiling in choices:
        with pl.trace(blocks=tiling.cluster_blocks) as trace:
            traced = run(lambda *_, tiling=tiling: tiling)
        assert torch.equal(traced, run(lambda *_, tiling=tiling: tiling))
        (launch,) = trace.launches
        if tiling.k_tiles % tiling.splits == 0:  # a model gives all its blocks the same number of steps
            tiles = len(range(0, tiling.unit_rows * tiling.unit_columns, tiling.clusters))
            sizes = {"sharers": tiling.cluster_rows * tiling.cluster_columns, "splits": tiling.splits}
            peers = {each.name: sizes[each.name] for each in launch.plan._flow.peers}
            assert_follows_model(launch, 0, [tiling.k_tiles // tiling.splits] * tiles, peers)
    dispatch._cache.runners.clear()


@pytest.mark.gpu
def test_a_users_kernel_does_what_its_model_does(tmp_path):
    steps = [9, 0, 0, 1, 17, 3, 0]
    tensors = {"x": torch.zeros(128 * 1024, device="cuda"), "out": torch.empty(6, 8, 128, device="cuda")}
    with pl.trace(blocks=4) as trace:
        everything_kernel()(6, **tensors, steps=torch.tensor(steps, dtype=torch.int32, device="cuda"), tiles=len(steps))
    (launch,) = trace.launches
    assert {event.block for event in launch.events} == {0, 1, 2, 3}
    assert all(event.start <= event.end for event in launch.events)
    assert {event.value for event in launch.events if (event.kind, event.barrier) == ("expect", "Part full")} == {32768}
    assert_follows_model(launch, 2, steps)
    trace.save(tmp_path / "trace.json")
    assert len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) > len(launch.events)


def _with_release(name, release, blocks, chunks):
    """The lines of the error from the example's kernel, with this in place of its release."""
    double = example("double_buffer")
    source = double["SOURCE"].replace("ring.release(slot);", release)
    kernel = pl.Kernel(name, source, double["PARAMETERS"], pipeline=double["pipeline"])
    x = torch.ones(chunks * double["CHUNK"], device="cuda")
    with pl.debug(timeout=0.3), pytest.raises(pl.StuckError) as caught:
        kernel(blocks, x=x, y=torch.zeros_like(x), chunks=chunks, scale=2.0)
    return str(caught.value).splitlines()


@pytest.mark.gpu
def test_debug_mode_names_the_kernel_role_barrier_and_step():
    assert _with_release("forgetful", "", 1, 5) == [
        "forgetful was stuck for 0.3 s in 1 of its blocks. In block 0:",
        "  Consumer warp 0 to Consumer warp 3: waiting on Chunk full[0] for parity 1, at step 2",
        "  Producer: waiting on Chunk empty[0] for parity 0, at step 2",
    ]
    double = example("double_buffer")
    x, y = torch.ones(2, 5 * double["CHUNK"], device="cuda")
    with pl.debug():
        double["kernel"](2, x=x, y=y, chunks=5, scale=2.0)
    assert y.eq(2).all()


def _release_twice():
    assert _with_release("twice", "ring.release(slot), ring.release(slot);", 100, 1000)[1] == (
        "  Consumer warp 0 to Consumer warp 3: releasing Chunk empty[0] twice or out of order, at step 0"
    )


def _leave_warps_at_a_named_barrier():
    assert _with_release("parted", "if (Consumer::warp() == 3) ring.wait(); sync_warps<1, 4>();", 1, 1)[1:] == [
        "  Consumer warp 0 to Consumer warp 2: waiting on named barrier 1",
        "  Consumer warp 3: waiting on Chunk full[1] for parity 0, at step 1",
    ]


def _with_no_pipeline(name, body, threads):
    source = f"void run(const Arguments& a) {{ __shared__ BlockScratch scratch; ThisBlock block(scratch); {body} }}"
    return pl.Kernel(name, source, {"x": torch.float32}, threads=threads)


def _end_a_phase_straight_after_the_awaited_one():
    """Each block leaves its waiter a longer time to look, so some see the first phase end, but only once."""
    body = """
    if (warp_index() == 0) return block.wait();
    const u64 pauses[] = {10000, blockIdx.x};
    for (const u64 pause : pauses) {
      for (const u64 start = clock64(); clock64() - start < pause;) {}
      block.arrive(), block.arrive();
    }"""
    with pl.debug(timeout=0.3), contextlib.suppress(pl.StuckError):
        _with_no_pipeline("lapped", body, 64)(4096, x=torch.ones(4, device="cuda"))


def _wait_in_many_waves():
    kernel = _with_no_pipeline("lonely", "block.wait();", 1024)
    blocks = 50 * kernel.resident_blocks()
    with pl.debug(timeout=3), pytest.raises(pl.StuckError, match=f"(?s) {blocks} of its.*warp 0 to warp 31.*ThisBlock"):
        kernel(blocks, x=torch.ones(4, device="cuda"))


def _use_the_context():
    assert torch.ones(3, device="cuda").sum() == 3


@pytest.fixture(scope="module")
def process():
    """Which a hang cannot take the other tests down with."""
    with Ranks(1, backend=None) as ranks:
        yield ranks


@pytest.mark.gpu
@pytest.mark.parametrize(
    "scenario",
    [_release_twice, _leave_warps_at_a_named_barrier, _end_a_phase_straight_after_the_awaited_one, _wait_in_many_waves],
)
def test_no_wait_is_endless_in_debug_mode(process, scenario):
    process.run(scenario)
    process.run(_use_the_context)

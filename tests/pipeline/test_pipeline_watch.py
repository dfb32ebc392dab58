"""Trace mode holds the kernels to their models, and debug mode explains a hang."""

import json

import pytest
import torch
from pipeline_zoo import EVERYTHING, assert_follows_model, everything_kernel, example

import warploom as wl
from warploom import pipeline as pl
from warploom.gemm import cost, menu
from warploom.ops.linear import dispatch
from warploom.pipeline.watch import Event, Trace, TracedLaunch, watched
from warploom.runtime.compiler import compile_kernel
from warploom.runtime.device import H100
from warploom.runtime.plan import rehearse


@pytest.mark.parametrize("rows", [1, 4096])
def test_only_a_watched_build_holds_any_of_the_modes(rows):
    x, weight = (torch.empty(n, 4096, dtype=torch.half, device="meta") for n in (rows, 4096))
    with rehearse(H100, every_size=False) as kernels:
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
        dispatch._remembered.runners.clear()
        return wl.linear(x, weight, **options)

    run(lambda problem, device: choices.extend(menu.tilings(problem, device)) or choices[0])
    for tiling in choices:
        with pl.trace(blocks=tiling.cluster_blocks) as trace:
            traced = run(lambda *_, tiling=tiling: tiling)
        assert torch.equal(traced, run(lambda *_, tiling=tiling: tiling))
        (launch,) = trace.launches
        if tiling.steps % tiling.splits == 0:  # a model gives all its blocks the same number of steps
            tiles = len(range(0, tiling.unit_rows * tiling.unit_columns, tiling.clusters))
            sizes = {"sharers": tiling.cluster_rows * tiling.cluster_columns, "splits": tiling.splits}
            peers = {each.name: sizes[each.name] for each in launch.plan._flow.peers}
            assert_follows_model(launch, 0, [tiling.steps // tiling.splits] * tiles, peers)
    dispatch._remembered.runners.clear()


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


@pytest.mark.gpu
def test_debug_mode_names_the_kernel_role_barrier_and_step():
    double = example("double_buffer")
    source = double["SOURCE"].replace("ring.release(slot);", "")
    kernel = pl.Kernel("forgetful", source, double["PARAMETERS"], pipeline=double["pipeline"])
    x = torch.ones(5 * double["CHUNK"], device="cuda")
    arguments = {"x": x, "y": torch.zeros_like(x), "chunks": 5, "scale": 2.0}
    with pl.debug(timeout=0.3), pytest.raises(pl.StuckError) as caught:
        kernel(1, **arguments)
    assert str(caught.value).splitlines() == [
        "forgetful was stuck for 0.3 s in 1 of its blocks. In block 0:",
        "  Consumer warp 0 to Consumer warp 3: waiting on Chunk full[0] for parity 1, at step 2",
        "  Producer: waiting on Chunk empty[0] for parity 0, at step 2",
    ]
    with pl.debug():
        double["kernel"](2, **arguments)
    assert arguments["y"].eq(2).all()

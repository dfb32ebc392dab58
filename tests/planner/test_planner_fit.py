"""`warploom fit`, on logs made from systems that it must find again."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
from made_logs import H100, SIZES, text, timed

from warploom.bench import collectives_report as bench
from warploom.cli import main
from warploom.planner import load_system, predict

BASE = load_system("h100-sxm")
# Slower than the preset in every way, so that a fit that did nothing would fail.
TRUE = replace(
    BASE,
    domain=replace(BASE.domain, bandwidth=290, nvls_bandwidth=240, ll_base=10, ll_hop=0.8, nvls_base=55),
    network=replace(BASE.network, bandwidth=22, ll_hop=7, ll128_hop=9, simple_hop=20),
    warploom=replace(BASE.warploom, hop=2, barrier=3.5, efficiency=0.7),
)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Saves the logs and fits them; gives the exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(logs, *options):
        for number, log in enumerate(logs):
            Path(f"{number}.log").write_bytes(log.encode())
        return main(["fit", *(f"{number}.log" for number in range(len(logs))), *options]), *capsys.readouterr()

    return run


@pytest.fixture
def fit(run):
    def fit(logs, *options):
        code, out, err = run(logs, *options, "--json")
        assert code == 0, err
        return json.loads(out)

    return fit


def flags(report):
    return {each["kind"]: each["sizes"] for run in report["runs"] for each in run["findings"]}


def noisy(gpus):
    draw = random.Random(gpus)
    return text({size: time * draw.gauss(1, 0.015) for size, time in timed(TRUE, gpus=gpus).items()}, gpus=gpus)


def test_a_fit_predicts_sizes_and_clusters_that_it_has_not_seen(fit):
    fit([noisy(gpus) for gpus in (2, 8, 16, 64)])
    system = load_system("fitted.toml")
    assert system.network.bandwidth == pytest.approx(22, rel=0.03)
    assert system.domain.nvls_bandwidth == pytest.approx(240, rel=0.03)
    for gpus in (4, 32, 512):
        sizes = [3 * size for size in SIZES[:-2]]
        assert timed(system, gpus=gpus, sizes=sizes) == pytest.approx(timed(TRUE, gpus=gpus, sizes=sizes), rel=0.15)
    assert [predict("all_reduce", "1G", system=system, gpus=gpus).extrapolated for gpus in (32, 512)] == [False, True]


def test_what_a_log_says_nothing_about_is_kept(fit):
    fit([text(timed(TRUE, algorithm="ring"))], "--algorithm", "Ring")
    system = load_system("fitted.toml")
    assert system.domain.bandwidth == pytest.approx(290, rel=0.02)
    assert "nvls_bandwidth" in system.domain.assumed and system.domain.nvls_bandwidth == BASE.domain.nvls_bandwidth
    assert (system.network, system.warploom) == (BASE.network, BASE.warploom)


def test_a_log_as_people_save_it_gives_the_same_fit(fit):
    assert fit([noisy(8)]) == fit(["Rack 3, after the repair\r\n" + noisy(8).replace("\n", "\r\n\r\n")])


def test_a_healthy_run_is_reported_and_charted(run):
    code, out, _ = run([text(timed())], "--chart", "fit.svg", "--out", "$a$.toml")
    assert code == 0 and "Nothing looks unhealthy" in out and "nvls/simple" in out and "Saved $a$.toml" in out
    assert "$a$: points are measured" in Path("fit.svg").read_text()


def test_slow_sizes_are_flagged_and_do_not_bend_the_fit(fit):
    times = timed()
    report = fit([text(times | {2**14: 4 * times[2**14], 2**30: 1.6 * times[2**30]})])
    assert flags(report) == {"inversion": [2**14], "slow_size": [2**30]}
    assert timed("fitted.toml") == pytest.approx(times, rel=0.03)


def test_a_run_that_is_slow_throughout_is_flagged(fit):
    slow = replace(BASE, network=replace(BASE.network, bandwidth=12, entry=90))
    assert flags(fit([text(timed(slow, gpus=32), gpus=32)])).keys() == {"low_bandwidth", "high_latency"}


def test_launch_bound_rows_give_way_to_a_better_log(fit):
    one_process = text({size: max(time, 40) for size, time in timed().items()}, per_process=8)
    assert flags(fit([one_process, one_process, text(timed())])).keys() == {"launch_bound"}
    assert timed("fitted.toml") == pytest.approx(timed(), rel=0.02)


def test_an_unknown_card_starts_from_the_nearest_preset(fit):
    report = fit([text(timed("pcie", gpus=2), gpus=2, card="NVIDIA GeForce RTX 4090")])
    assert report["base"] == "pcie" and "--system" in report["notes"][0]


def test_nodes_take_their_size_from_the_log(fit):
    fit([text(timed(gpus=16, nodes=4), gpus=16, per_node=4)])
    assert predict("all_reduce", 8, system="fitted.toml", gpus=64).nodes == 16


def benched(library, shared_gpu=False, processes=8):
    locations = [bench.Location(rank, rank % processes, "node0", rank, "0000:19:00", H100) for rank in range(8)]
    rows = [
        bench.Row(size, size // 2, 5, dict.fromkeys(bench.PLACEMENTS, bench.Reading(time, 0)))
        for size, time in timed(TRUE, library=library).items()
    ]
    return bench.Sweep(library, "1.0", bench.Request(), locations, shared_gpu, [], rows)


@pytest.mark.parametrize("show", [bench.as_text, lambda *sweeps: json.dumps(bench.as_dict(*sweeps))])
def test_our_own_bench_fits_our_constants(show, fit, run):
    report = fit([show(benched("warploom"), benched("nccl"))])
    assert [each["library"] for each in report["runs"]] == ["warploom", "nccl"]
    assert timed("fitted.toml", library="warploom") == pytest.approx(timed(TRUE, library="warploom"), rel=0.05)
    assert not predict("all_reduce", "1M", system="fitted.toml", gpus=8, library="warploom").extrapolated

    assert "shared_gpu" in flags(fit([show(benched("warploom", shared_gpu=True, processes=1))]))
    local = predict("all_reduce", "1M", system="fitted.toml", gpus=8, library="warploom")
    assert local.extrapolated and "no link was measured" in local.notes[0]
    assert "took turns on one GPU" in run([show(benched("warploom", shared_gpu=True))])[2]


@pytest.mark.parametrize(
    ("logs", "options", "cause"),
    [
        ([text(timed(), wrong=SIZES)], [], "0.log: the run FAILED"),
        ([text(timed()), text(timed(), card="NVIDIA A100-SXM4-80GB")], [], "different GPUs"),
        ([text(timed())], ["--system", "h900"], "unknown system 'h900'"),
        ([text(timed())], ["--system", "a100", "--algorithm", "nvls"], "no NVSwitch that can add"),
        ([text(timed())], ["--algorithm", "fast"], "algorithm of all_reduce must be one of"),
        ([text(timed())], ["--out", "0.log"], "is not an earlier fit"),
        ([text(timed())], ["--out", "nowhere/a.toml"], "cannot write"),
        ([text(timed())], ["--chart", "a.txt"], "image format"),
        ([], ["missing.log"], "missing.log"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(logs, options, cause, run):
    code, out, err = run(logs, *options)
    assert (code, out) == (2, "") and cause in err
    assert [path.read_text() for path in sorted(Path().iterdir())] == logs

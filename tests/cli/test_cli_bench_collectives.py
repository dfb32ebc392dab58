"""`warploom bench collectives`: its options, its check of results, and its tables."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
from ranks import Ranks

import warploom as wl
from warploom.bench import Refusal, collectives, collectives_report
from warploom.bench.collectives_case import Case
from warploom.bench.collectives_report import PLACEMENTS, PROGRAMS, Location, Reading, Request, Row, Sweep
from warploom.bench.machine import why_no_kernels
from warploom.cli import main
from warploom.planner.logs import read_logs

SEATS = [Location(rank, 100 + rank, "node0", rank, "0000:19:00", "NVIDIA H100 80GB HBM3") for rank in range(4)]
SMALL = {"min_bytes": 24, "max_bytes": 2400, "factor": 10, "iters": 1, "eager": True}


def made_up(library="warploom", microseconds=10.0, wrong=0, shared_gpu=False, **request):
    rows = [
        Row(size, size // 2, 200, {place: Reading(microseconds, wrong) for place in PLACEMENTS})
        for size in (1_000_000, 2_000_000)
    ]
    return Sweep(library, "1.0", Request(**request), SEATS, shared_gpu, [], rows)


def rows_of(text):
    return [line.split() for line in text.splitlines() if line and not line.startswith("#")]


@pytest.mark.parametrize(
    ("collective", "redop", "root", "bus"),
    [
        ("all_reduce", "sum", "-1", "150.00"),
        ("all_gather", "none", "-1", "75.00"),
        ("broadcast", "none", "0", "100.00"),
    ],
)
def test_a_row_has_nccl_tests_columns_and_bus_bandwidth(collective, redop, root, bus):
    row = rows_of(made_up(collective=collective).as_text())[0]
    assert row == ["1000000", "500000", "bfloat16", redop, root, *["10.00", "100.00", bus, "0"] * 2]


def test_a_race_shows_both_tables_and_the_ratio():
    sweeps = made_up(), made_up("NCCL", 25.0, wrong=3)
    ours, theirs, ratios = collectives_report.as_text(*sweeps).split("\n\n")
    assert ours.startswith("# warploom 1.0: all_reduce on 4 ranks") and theirs.startswith("# NCCL 1.0")
    assert "values : 0 OK" in ours and "values : 12 FAILED" in theirs and "bandwidth    : 225\n" in ours
    assert ratios.count("2.50x") == 4 and not rows_of(ratios)
    data = collectives_report.as_dict(*sweeps)
    assert data["results"][0]["in_place"] == {"time": 10, "alg_bw": 100, "bus_bw": 150, "nwrong": 0}
    assert data["nccl"]["out_of_bounds"] == {"count": 12, "okay": "false"} and data["speedups"][0]["in_place"] == 2.5


@pytest.mark.parametrize("shared_gpu", [False, True])
@pytest.mark.parametrize(
    "show", [collectives_report.as_text, lambda *both: json.dumps(collectives_report.as_dict(*both))]
)
def test_the_planner_reads_what_is_printed(show, shared_gpu, tmp_path):
    sweeps = [made_up(name, shared_gpu=shared_gpu, collective="reduce_scatter") for name in ("warploom", "NCCL")]
    (tmp_path / "log").write_text(show(*sweeps))
    found = [(log.library, log.program, len(log.hosts), log.shared_gpu) for log in read_logs(tmp_path / "log")]
    assert found == [(library, "reduce_scatter", 4, shared_gpu) for library in ("warploom", "nccl")]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("collectives gemm", "without the other suites"),
        ("collectives --save run.json", "--save does not apply"),
        ("collectives -b 2M -e 1M", "is above --max-bytes"),
        ("collectives -f 1", "--factor must be 2"),
        ("collectives --ranks 9", "from 2 to 8"),
        ("collectives --iters 1000000", "at most 10000"),
        ("collectives --collective AllGather --op max", "reduces nothing"),
        ("collectives --collective alltoall --algorithm ring", "only to all_reduce"),
        ("collectives --algorithm nvls --op avg", "takes only --op sum"),
        ("gemm --max-bytes 1M", "--max-bytes applies only"),
        ("gemm --dtype fp32", "float32 applies only"),
    ],
)
def test_options_that_do_not_go_together_are_refused(words, cause, capsys):
    assert main(["bench", *words.split()]) == 2
    assert cause in capsys.readouterr().err


def test_a_bad_size_is_named(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "collectives", "-e", "lots"])
    assert "'lots' is not a size" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "sizes"), [("-b 256M", (256 << 20,) * 2), ("-e 64", (64, 64)), ("-b 1KiB -e 1e9", (1024, 10**9))]
)
def test_sizes_are_read_and_wrong_results_fail_the_command(words, sizes, capsys):
    with mock.patch.object(collectives, "run", return_value=[made_up(wrong=1)]) as run:
        assert main(["bench", "collectives", *words.split(), "--dtype", "float", "--json"]) == 1
    assert run.call_args.args == (Request("all_reduce", *sizes, dtype="float32"),)
    assert json.loads(capsys.readouterr().out)["format"] == "warploom-bench-collectives"


@pytest.mark.skipif(not why_no_kernels(), reason="there is a Hopper GPU")
def test_it_says_that_it_needs_a_gpu(capsys):
    assert main(["bench", "collectives", "--json"]) == 2
    out, err = capsys.readouterr()
    assert "needs a Hopper GPU" in err and not out


@pytest.mark.parametrize("collective", PROGRAMS)
def test_a_call_that_did_nothing_is_counted_wrong(collective):
    for in_place in (False, True):
        case = Case(Request(collective), 1, 3, tuple(torch.zeros(2, 3000, dtype=torch.bfloat16)), 6000, in_place)
        case.fill()
        assert case.count_wrong() > len(case.output) / 2


def sweep_over_gloo(request, spoil=False):
    comm = wl.Communicator(device="cpu")
    if spoil and comm.rank == 2:
        right = comm.all_reduce
        comm.all_reduce = lambda tensor, *args, **kwargs: (right(tensor, *args, **kwargs), tensor[:5].add_(1))
    try:
        with mock.patch.object(collectives, "ROUNDS", 1):
            return collectives.sweep(request, [comm], sharing=False)
    except Refusal as refusal:
        return str(refusal)


@pytest.fixture(scope="module")
def three():
    with Ranks(3, env={"CUDA_VISIBLE_DEVICES": ""}) as ranks:
        yield ranks


@pytest.mark.parametrize(
    "options",
    [{"collective": name} for name in PROGRAMS] + [{"op": "avg"}, {"op": "min", "dtype": "float32", "symmetric": True}],
    ids=str,
)
def test_both_libraries_pass_the_check_on_real_ranks(three, options):
    request = Request(**SMALL | options)
    sweeps, *others = three.run(sweep_over_gloo, request)
    sizes = [24, 240, 2400] if request.collective in ("all_reduce", "broadcast") else [240, 2400]
    assert [(sweep.library, sweep.wrong) for sweep in sweeps] == [("warploom", 0), ("NCCL", 0)]
    assert [row.size for row in sweeps[0].rows] == sizes and [seat.rank for seat in sweeps[0].locations] == [0, 1, 2]
    assert others == [sweeps] * 2


def test_one_ranks_wrong_elements_reach_the_table(three):
    ours, theirs = three.run(sweep_over_gloo, Request(**SMALL), True)[0]
    assert {(row[8], row[12]) for row in rows_of(ours.as_text())} == {("5", "5")} and not theirs.wrong


def test_what_the_ranks_cannot_run_is_refused(three):
    assert "--algorithm nvls cannot run" in three.run(sweep_over_gloo, Request(algorithm="nvls"))[0]
    assert "too small for all_gather on 3" in three.run(sweep_over_gloo, Request("all_gather", 8, 32))[0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "words", [*(f"--collective {name}" for name in PROGRAMS), "--eager --symmetric --op avg --algorithm two_shot"]
)
def test_local_ranks_print_a_table(words, capsys):
    assert main(f"bench collectives --ranks 3 -b 4K -e 4M -f 1024 --iters 3 {words}".split()) == 0
    out = capsys.readouterr().out
    assert "share one GPU" in out and out.count("#  Rank") == 3 and len(rows_of(out)) == 2


@pytest.mark.gpu
def test_under_torchrun_it_races_nccl(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    words = ["--nproc-per-node=2", "-m", "warploom", "bench", "collectives", "-b", "64K", "-e", "64K", "--json"]
    done = subprocess.run([*torchrun, *words], capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    data = json.loads(done.stdout)
    assert data["out_of_bounds"]["count"] == data["nccl"]["out_of_bounds"]["count"] == 0 and len(data["speedups"]) == 1
    assert any("mean nothing" in note for note in data["notes"]) == (torch.cuda.device_count() < 2)
    assert not any("cannot run" in note for note in data["notes"])

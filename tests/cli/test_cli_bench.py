"""`warploom bench`: its suites, its checks, and saved runs."""

import copy
import dataclasses
import json
import xml.etree.ElementTree as ElementTree

import pytest
import torch

from warploom.bench import Refusal, runner, suite, timing
from warploom.bench.machine import why_no_kernels
from warploom.bench.record import Result, Run
from warploom.cli import main
from warploom.runtime.target import H100

WIN = Result("gemm", "plain", [512, 512, 512], "bfloat16", "graph", {"warploom": 5, "cublas": 20, "other": 30}, 8, 4)
LOSS = Result("gemm", "plain", [8, 64, 64], "bfloat16", "graph", {"warploom": 8, "cublas": 2}, 8, 4)
SAVED = Run({"card": "H100 é"}, [WIN, LOSS]).as_dict()
SMALL = suite.select([], [(5, 48, 40), (5, 40)])
CPU = suite.Random(torch.bfloat16, "cpu")


def changed(**fields):
    data = copy.deepcopy(SAVED)
    data["results"][0].update(fields)
    return data


@pytest.fixture
def write(tmp_path):
    def write(data, name="run.json"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize("entry", SMALL, ids=lambda entry: f"{entry.suite}-{entry.variant}")
def test_every_variant_does_its_peers_job_and_a_wrong_result_is_caught(entry):
    torch.manual_seed(0)
    case = entry.build(CPU, *entry.shape)
    inputs = case.inputs()
    right = runner.check(case, inputs)
    wrong = runner.check(dataclasses.replace(case, ours=lambda *args: case.ours(*args) * 1.1), inputs)
    assert right.error <= right.allowed < wrong.error


def test_compile_time_is_measured_for_the_kernels_of_a_call():
    (entry, _) = suite.select(["norm"], [(4, 64)])
    case = entry.build(CPU, *entry.shape)
    (seconds,) = runner.cold_compile_seconds(case, case.inputs(), H100)
    assert seconds > 0


def test_a_race_rotates_the_order_and_takes_medians():
    order, readings = [], {"a": iter([1, 100, 2]), "b": iter([7, 5, 6])}
    clocks = {name: lambda name=name: order.append(name) or next(readings[name]) for name in readings}
    assert timing.medians(clocks, rounds=3) == {"a": 2, "b": 6}
    assert "".join(order) == "abbaab"


def test_inputs_rotate_past_the_cache_in_2_to_64_sets():
    assert [timing.sets_to_rotate(nbytes) for nbytes in (1, 30_000_000, 10**10)] == [64, 7, 2]


def test_given_shapes_go_to_the_suites_that_they_fit():
    assert {entry.suite for entry in suite.select([], [(4, 8)])} == {"norm"}
    with pytest.raises(Refusal, match="gemm takes MxNxK"):
        suite.select(["gemm"], [(4, 8)])
    with pytest.raises(Refusal, match="no --shape fits norm"):
        suite.select(["gemm", "norm"], [(4, 8, 8)])


@pytest.mark.parametrize(
    "words", [["nope"], ["--shape", "4x0x4"], ["--shape", "4xx4"], ["--shape", f"4x{2**63}x4"], ["--tolerance", "10"]]
)
def test_bad_options_are_named(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *words])
    assert "is not" in capsys.readouterr().err


@pytest.mark.skipif(not why_no_kernels(), reason="there is a Hopper GPU")
def test_nothing_is_raced_without_a_gpu(capsys):
    assert main(["bench", "gemm", "--json"]) == 2
    out, err = capsys.readouterr()
    assert not out and "needs a Hopper GPU" in err


def test_the_table_shows_wins_losses_and_their_mean(write, capsys):
    assert main(["bench", "--load", write(SAVED)]) == 0
    out = capsys.readouterr().out
    assert " 4.00x" in out and "loss 0.25x" in out and "fastest peer: 1.00x" in out


def test_a_fault_scores_zero_and_fails_the_command(write, capsys):
    assert main(["bench", "--json", "--load", write(changed(fault="wrong result", microseconds={}))]) == 1
    assert json.loads(capsys.readouterr().out)["scores"] == {"gemm": 0}


def test_a_loaded_run_can_be_narrowed_and_saved(write, tmp_path):
    assert main(["bench", "--load", write(SAVED), "--shape", "8x64x64", "--save", str(tmp_path / "one.json")]) == 0
    assert json.loads((tmp_path / "one.json").read_text())["results"] == SAVED["results"][1:]
    assert main(["bench", "norm", "--load", write(SAVED)]) == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_run_saved_on_windows_reads_the_same(encoding, write, capsys):
    text = json.dumps(SAVED, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    assert main(["bench", "--json", "--load", write(text.encode(encoding))]) == 0
    assert json.loads(capsys.readouterr().out) == SAVED


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not JSON"),
        (json.dumps(SAVED).encode()[:-9], "not JSON"),
        (json.dumps(SAVED, ensure_ascii=False).encode("cp1252"), "UTF-8"),
        ([1], "another kind of file"),
        (SAVED | {"version": 2}, "version is 2"),
        (SAVED | {"results": []}, "results must be"),
        (SAVED | {"results": [{}]}, "results[0].suite is missing"),
        (changed(microseconds={"warploom": "5", "cublas": 1}), "results[0].microseconds"),
        (changed(microseconds={"warploom": 0, "cublas": 1}), "positive"),
        (changed(microseconds={"warploom": 5}), "of a peer"),
        (changed(extra_bytes=float("nan")), "extra_bytes"),
        (changed(method="GRAPH"), 'results[0].method is "GRAPH"'),
    ],
    ids=range(12),
)
def test_a_bad_file_gets_one_line_with_the_cause(content, cause, write, capsys):
    assert main(["bench", "--load", write(content)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and "run.json" in line


@pytest.mark.parametrize(
    ("fields", "flagged"),
    [
        ({"microseconds": {"warploom": 5.3, "cublas": 20}}, None),
        ({"microseconds": {"warploom": 10, "cublas": 40}}, None),  # a slower card slows both
        ({"microseconds": {"warploom": 6, "cublas": 20}}, "fell from 4.00x to 3.33x"),
        ({"extra_bytes": 8 << 20}, "memory grew"),
        ({"fault": "wrong result"}, "now fails"),
    ],
)
def test_regressions_against_a_baseline(fields, flagged, write, capsys):
    code = main(["bench", "--json", "--load", write(changed(**fields)), "--baseline", write(SAVED, "old.json")])
    regressions = json.loads(capsys.readouterr().out)["baseline"]["regressions"]
    assert code == len(regressions) == bool(flagged)
    assert not flagged or flagged in regressions[WIN.label]


def test_a_baseline_with_nothing_in_common_is_not_a_pass(write):
    other = Run({}, [dataclasses.replace(WIN, dtype="float16")]).as_dict()
    assert main(["bench", "--load", write(SAVED), "--baseline", write(other, "old.json")]) == 2


def test_text_from_a_file_stays_text(write, tmp_path, capsys):
    text, chart = r"[/bold] $\nope{$ :smile: <b>", tmp_path / "chart.svg"
    path = write(changed(variant=text) | {"machine": {"card": text}})
    assert main(["bench", "--load", path, "--chart", str(chart)]) == 0
    assert capsys.readouterr().out.count(text) == 2
    assert "".join(ElementTree.parse(chart).getroot().itertext()).count(text) == 2


@pytest.mark.parametrize(("option", "name"), [("--save", "no/run.json"), ("--chart", "chart.txt"), ("--save", ".")])
def test_unusable_outputs_are_refused_before_racing(option, name, tmp_path, capsys):
    assert main(["bench", option, str(tmp_path / name)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(tmp_path) in line


@pytest.mark.gpu
def test_a_real_race_is_checked_timed_and_saved(tmp_path, capsys):
    path = str(tmp_path / "run.json")
    assert main(["bench", "gemm", "host", "--shape", "256x512x512", "--save", path, "--json"]) == 0
    raced = json.loads(capsys.readouterr().out)
    assert [result["method"] for result in raced["results"]] == ["graph", "host"]
    assert all(result["speedup"] > 0 and result["compile_seconds"] for result in raced["results"])
    assert main(["bench", "--load", path, "--baseline", path]) == 0

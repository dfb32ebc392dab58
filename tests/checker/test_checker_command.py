"""`warploom verify`, on what is shipped and on users' files."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from warploom import catalog
from warploom.cli import main
from warploom.comm.protocols import Collective, kernels
from warploom.pipeline.checker.mutants import WHY_HARMLESS, mutations

MANUAL = (Path(__file__).parents[2] / "docs/kernels.md").read_text().partition("## The checker")[2]
EXAMPLE, REPORT = (re.search(rf"```{kind}\n(.*?)```", MANUAL, re.DOTALL)[1] for kind in ("python", "text"))
BROKEN = EXAMPLE.replace("    consumer.wait(full[slot], lap)\n", "")


@pytest.fixture
def verify(tmp_path, capsys):
    def run(source, *options):
        (path := tmp_path / "mine.py").write_text(source)
        return main(["verify", str(path), *options]), *capsys.readouterr()

    return run


def test_every_shipped_protocol_passes_and_every_harmful_mutant_is_caught(capsys):
    assert main(["verify", "--mutants", "--json"]) == 0
    checked, pipelines = json.loads(capsys.readouterr().out)["checked"], catalog.pipelines()
    assert [entry["name"] for entry in checked] == [each.name for each in (*pipelines, *catalog.collectives())]
    assert {tuple(entry) for entry in checked} == {("name", "ok", "actions", "protocols", "mutants")}
    declared, collectives = checked[: len(pipelines)], checked[len(pipelines) :]
    assert all(protocol["ok"] and "steps" in protocol["bounds"] for each in declared for protocol in each["protocols"])
    for entry in collectives:
        assert {protocol["bounds"][:7] for protocol in entry["protocols"] if protocol["ok"]} == {"2 ranks", "3 ranks"}
        assert entry["mutants"]["caught"] >= 2
    survivors = {(entry["name"], one["mutant"]) for entry in checked for one in entry["mutants"]["survivors"]}
    swap = "flipped parity: Consumer's wait on Consumer turn"  # of two warpgroups, this only lets the other start
    # A scheduler that also fills Q's two stages cannot get four work tiles ahead, so Q's barriers guard those too.
    early = "early release: Consumer's arrive on WorkTiles empty"
    appending = {(each.name, early) for each in pipelines if each.name.endswith("fused append")}
    assert survivors == {("attention 128x128x64", swap), ("attention 128x128x64, cp.async", swap), *appending}
    assert min(entry["mutants"]["caught"] for entry in declared) >= 10
    assert {mutation.kind for mutation in mutations(pipelines[0].plan().protocols()[0])} == set(WHY_HARMLESS)


def test_a_fault_in_a_collective_exits_with_1_and_shows_its_scenario(monkeypatch, capsys):
    monkeypatch.setattr(catalog, "pipelines", list)
    monkeypatch.setattr(catalog, "collectives", lambda: [Collective("ring")])
    monkeypatch.setattr(kernels, "SLOTS", kernels.SLICES)
    assert main(["verify"]) == 1
    out = capsys.readouterr().out
    assert re.search(r"collective ring +deadlock +8 ", out)
    assert "waits on rank 0's block 0's freed" in out and "On ranks 0 and 1: ring(" in out and "To mend:" in out


def test_the_manuals_example_passes(verify):
    status, out, err = verify(EXAMPLE)
    assert status == 0
    assert "5 steps (1 block, 2 roles, 30 actions)" in out
    assert out.endswith("No fault in any interleaving of 1 protocol.\n")
    assert "Checking double buffer" in err


def test_a_fault_exits_with_1_and_reads_as_in_the_manual(verify):
    status, out, _ = verify(BROKEN, "--mutants")
    assert status == 1
    assert " ".join(REPORT.split()) in " ".join(out.split())


def test_json_holds_the_verdict_and_nothing_that_the_file_prints(verify):
    status, out, _ = verify(BROKEN, "--json")
    report = json.loads(out)
    (verdict,) = report["checked"][0]["protocols"]
    assert (status, report["ok"], verdict["fault"]) == (1, False, "early-read")
    assert verdict["trace"] == ["Consumer reads step 0 from tile[0]"]


def test_a_mutant_that_survives_is_listed_with_why(verify):
    status, out, _ = verify(EXAMPLE.replace("2, 5", "2, 2"), "--mutants")
    assert status == 0
    assert "dropped wait: Producer's wait on empty" in out
    assert "other waits already order" in out


def test_pipelines_plans_and_lists_are_each_checked_once(verify, tmp_path):
    (tmp_path / "neighbour_of_mine.py").write_text(EXAMPLE)
    source = """
from neighbour_of_mine import p
from warploom import catalog
first, second = catalog.pipelines()[:2]
plan, again, protocols = first.plan(), second, [p]
if __name__ == "__main__":
    raise SystemExit("launched")
"""
    status, out, _ = verify(source, "--json")
    names = [entry["name"] for entry in json.loads(out)["checked"]]
    assert status == 0
    assert sorted(names) == sorted(["double buffer", *(each.name for each in catalog.pipelines()[:2])])


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("x = 1", "has no Pipeline, Plan or Protocol"),
        ("x = 1\n1 / 0", "failed to load at line 2: ZeroDivisionError"),
        ("def", "failed to load: SyntaxError"),
        ("raise SystemExit(0)", "failed to load at line 1: SystemExit"),
        ("from warploom.pipeline import Protocol\nProtocol('p').barrier('b', 0)", "arrivals of b must be from 1"),
        ("from warploom.pipeline import Protocol\np = Protocol('p')", "has no roles"),
    ],
)
def test_a_file_that_cannot_be_checked_gets_one_line(verify, source, reason):
    status, out, err = verify(source)
    (line,) = [line for line in err.splitlines() if not line.startswith("Checking")]
    assert (status, out) == (2, "")
    assert line.startswith("warploom verify: ") and reason in line


def test_a_missing_file_is_refused(tmp_path, capsys):
    assert main(["verify", str(tmp_path / "absent.py")]) == 2
    assert "absent.py is not a file" in capsys.readouterr().err


def test_a_users_file_needs_no_torch(tmp_path):
    (path := tmp_path / "mine.py").write_text(EXAMPLE)
    code = "import sys; sys.modules['torch'] = None; from warploom.cli import main; sys.exit(main(sys.argv[1:]))"
    done = subprocess.run([sys.executable, "-c", code, "verify", path, "--mutants"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

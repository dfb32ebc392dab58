"""The command, its worker and its reports. Made-up probes stand in for the GPU."""

import json
import os
import re
import signal
import sys
import time
from functools import partial
from html.parser import HTMLParser
from pathlib import Path

import pytest

from warploom.cli import main
from warploom.probe import NAMES
from warploom.probe.finding import Check, Measurement, Probe, Reading

HOSTILE = '<script>alert("x")</script> & [bold]$1'


def sound():
    print("chatter", flush=True)
    readings = {HOSTILE: Reading(20, 19, 21.5, 9), "slow": Reading(1234.5, 1200, 1300, 9)}
    return [Measurement("Time", "ns", readings), Measurement("Hit rate", "%", {}, not_run="no counters")]


def wrong():
    raise RuntimeError(f"wrong result {HOSTILE}\nand more")


def interrupting(note):
    note.write_text(str(os.getpid()))
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(600)


def judge(found):
    return [Check(label, "ns", reading, 10, 50) for label, reading in found["Time"].items()]


@pytest.fixture
def probes(monkeypatch):
    """Give it each name's way of measuring."""
    from warploom.probe import runner  # not above: every worker imports this file, and torch is slow to load

    def install(**measures):
        monkeypatch.setattr(runner, "load", lambda name: Probe(HOSTILE, "How.", measures[name], judge, lambda _: []))
        return list(measures)

    monkeypatch.setattr(runner, "why_no_kernels", lambda: None)
    monkeypatch.setattr(runner, "describe_machine", lambda: {"card": HOSTILE})
    monkeypatch.setattr(runner, "current_target", lambda: None)
    return install


def test_json_is_all_that_stdout_holds(probes, capfd):
    assert main(["probe", *probes(banks=sound), "BANKS", "--json"]) == 0
    out, err = capfd.readouterr()
    data = json.loads(out)
    assert (data["format"], data["version"]) == ("warploom-probe", 1)
    (probe,) = data["probes"]
    assert (probe["name"], probe["verdict"], probe["not_run"]) == ("banks", "partly", None)
    assert probe["measurements"][0]["readings"]["slow"] == {"median": 1234.5, "low": 1200, "high": 1300, "samples": 9}
    assert probe["measurements"][1] == {"name": "Hit rate", "unit": "%", "readings": {}, "not_run": "no counters"}
    assert [(c["least"], c["most"], c["verdict"]) for c in probe["checks"]] == [(10, 50, "holds"), (10, 50, "false")]
    assert "[1/1] banks" in err and "chatter" in err


def test_a_probe_that_fails_dies_or_hangs_has_no_figure_and_stops_no_other(probes, capfd, monkeypatch):
    monkeypatch.setattr("warploom.probe.runner.SECONDS_EACH", 5)
    names = probes(peak=partial(int, "x"), stages=partial(os._exit, 1), graphs=partial(time.sleep, 600), banks=sound)
    assert main(["probe", *names, "--json"]) == 1
    *lost, last = json.loads(capfd.readouterr().out)["probes"]
    for probe, reason in zip(lost, ("invalid literal", "died", "did not finish in 5 s"), strict=True):
        assert reason in probe["not_run"]
        assert (probe["verdict"], probe["measurements"], probe["checks"]) == ("not run", [], [])
    assert last["verdict"] == "partly"


def test_ctrl_c_ends_the_worker_and_keeps_an_earlier_page(probes, capfd, tmp_path):
    (page := tmp_path / "report.html").write_text("earlier")
    names = probes(banks=partial(interrupting, tmp_path / "pid"))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        assert main(["probe", *names, "--html", str(page)]) == 130
    finally:
        signal.signal(signal.SIGINT, before)
    out, err = capfd.readouterr()
    assert not out and "Traceback" not in err and page.read_text() == "earlier"
    assert not Path("/proc", (tmp_path / "pid").read_text()).exists()


def test_a_page_that_cannot_be_written_loses_no_measurement(probes, capfd, tmp_path):
    (page := tmp_path / "report.html").symlink_to("/dev/full")
    assert main(["probe", *probes(banks=sound), "--json", "--html", str(page)]) == 1
    out, err = capfd.readouterr()
    assert json.loads(out)["probes"][0]["verdict"] == "partly" and f"cannot write {page}: No space" in err


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + " "


def test_the_table_and_the_page_say_the_same_and_keep_text_as_text(probes, capfd, tmp_path):
    assert main(["probe", *probes(banks=sound, peak=wrong), "--html", str(tmp_path / "report.html")]) == 1
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    for text in capfd.readouterr().out, page.text:
        for part in "How.", "20 ns", "19 to 21.5", "1,234 ns", "10 to 50 ns", "partly", "no counters":
            assert part in text
        assert f"Not run: wrong result {HOSTILE}" in text and "and more" not in text
    assert not {"script", "link", "img"} & {tag for tag, _ in page.tags}
    assert all(found["href"].startswith("#") for _, found in page.tags if "href" in found)
    quick, slow, *_ = (float(found["width"][:-1]) for _, found in page.tags if found.get("class") == "bar")
    assert slow / quick == pytest.approx(1234.5 / 20, rel=0.01) and slow < 100


def test_without_a_gpu_it_says_what_it_needs(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert main(["probe", "--json", "--html", str(tmp_path / "report.html")]) == 2
    out, err = capsys.readouterr()
    assert not out and "need a Hopper GPU" in err and not list(tmp_path.iterdir())


def test_bad_arguments_are_refused_before_any_work(capsys, tmp_path):
    assert main(["probe", "--html", str(tmp_path / "absent/report.html")]) == 2
    assert "cannot write" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["probe", "bank"])
    assert "'bank' is not one of barriers" in capsys.readouterr().err


def test_the_manual_lists_every_probe():
    manual = (Path(__file__).parents[2] / "docs/commands.md").read_text().partition("## warploom probe")[2]
    assert tuple(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE)[: len(NAMES)]) == NAMES


NCU_REPORT = """
print('==PROF== Connected to process 1')
print('"ID","Kernel Name","Section Name","Metric Name","Metric Unit","Metric Value"')
for id, (hits, misses) in enumerate([("1,000", "3,000"), ("2,000", "0"), ("0", "0")] * 9 + [("900", "100")] * FUSED):
    for metric, value in ("hit", hits), ("miss", misses):
        print(f'"{id}","f<a, b>","Metrics","lts__t_sectors_lookup_{metric}.sum","sector","{value}"')
"""


@pytest.fixture
def hit_rates(monkeypatch, tmp_path):
    """Give it the Python that stands in for ncu."""
    from warploom.probe.claims import fusion

    def under(program):
        if program:
            (tmp_path / "ncu").write_text(f"#!{sys.executable}\n{program}")
            (tmp_path / "ncu").chmod(0o755)
        return fusion.hit_rates()

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("warploom.probe.counters.SECONDS", 3)
    return under


def test_a_hit_rate_is_over_all_the_sectors_of_a_call(hit_rates):
    assert hit_rates(f"FUSED = 9{NCU_REPORT}").readings == {"unfused": (50, 50, 50, 9), "fused": (90, 90, 90, 9)}


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (None, "not on the PATH"),
        ("print('==ERROR== ERR_NVGPUCTRPERM - no permission'); exit(1)", "ERR_NVGPUCTRPERM"),
        ("import time; time.sleep(600)", "did not finish"),
        (f"FUSED = 8{NCU_REPORT}", "35 kernels"),
        (f"FUSED = 9{NCU_REPORT}".replace("900", "n/a"), "no counts"),
    ],
    ids=["absent", "forbidden", "stuck", "short", "blank"],
)
def test_without_counters_the_hit_rates_are_not_run(hit_rates, program, reason):
    from warploom.probe.claims import fusion

    rates = hit_rates(program)
    assert reason in rates.not_run and not rates.readings
    assert {check.verdict for check in fusion.judge({rates.name: rates.readings})} == {"undecided"}


@pytest.mark.gpu
def test_the_quick_probes_run(capfd):
    names = ["barriers", "warp_sync", "launches", "banks", "coherence", "wmma_tiles"]
    status = main(["probe", *names, "--json"])
    found = {probe["name"]: probe for probe in json.loads(capfd.readouterr().out)["probes"]}
    assert {name: probe["not_run"] for name, probe in found.items()} == dict.fromkeys(names)
    assert status == 0 and all(probe["checks"] for probe in found.values())
    assert found["coherence"]["measurements"][0]["readings"]["through L1, after an acquire"]["high"] == 0

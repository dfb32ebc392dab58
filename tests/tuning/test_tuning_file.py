"""The tuning file: its format, its effect on plans, and what becomes of a bad one."""

import copy
import json
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from tuning_helpers import CARD, LAYERS, call_of, empty, own_settings, problem_of  # noqa: F401

import warploom as wl
from warploom.cli import doctor
from warploom.gemm import candidates, cost
from warploom.gemm.tuning import active, file
from warploom.gemm.tuning.entry import Choice, Key
from warploom.ops import dispatch
from warploom.ops.linear.plan import describe_problem, plan_linear, plan_tiling
from warploom.runtime.plan import dry_run
from warploom.runtime.target import CARDS, H100

pytestmark = pytest.mark.filterwarnings("error:warploom ignores")

SIZES = 300, 512, 768
# Written out, because files like it are in use and must go on working.
DOCUMENT = json.loads("""{
  "format": "warploom-tuning", "version": 1, "card": "h100-sxm", "sms": 132,
  "linear": [{
    "problem": {"m": 300, "n": [512], "k": 768, "dtype": "bfloat16", "out_dtype": "bfloat16", "weight": "rows",
                "gated": false, "bias": false, "norm": null, "epilogue": [], "operands": [],
                "aligned_x": true, "aligned_out": true},
    "tiling": {"rows": 256, "columns": 160, "groups": 2, "teams": 1, "slabs": 1, "blocks_per_sm": 1, "few_rows": false,
               "stages": 3, "fused_norm": false, "cluster_rows": 2, "cluster_columns": 1, "splits": 1}
  }]
}""")
CHOICE = Choice(**DOCUMENT["linear"][0]["tiling"])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "tuning-h100-sxm.json").write_text(json.dumps(DOCUMENT))
    return tmp_path / "tuning-h100-sxm.json"


def is_tuned(sizes=SIZES, card=CARD):
    with warnings.catch_warnings(action="ignore"):
        call, problem = call_of("plain", *sizes), problem_of("plain", *sizes)
    kernel = plan_linear(call, card).launches[0].kernel
    return kernel != plan_tiling(problem, cost.choose(problem, card)).launches[0].kernel


def changed(part=None, **fields):
    document = copy.deepcopy(DOCUMENT)
    (document["linear"][0][part] if part else document).update(fields)
    return json.dumps(document).encode()


def test_the_cards_file_in_the_cache_applies_to_exactly_its_problem(path):
    assert Choice.of(active.tuned_tiling(problem_of("plain", *SIZES), CARD)) == CHOICE
    assert is_tuned() and is_tuned(card=H100)
    assert not is_tuned((301, 512, 768)) and not is_tuned(card=CARDS["h200"])
    assert active.tuned_tiling(problem_of("transposed residual", *SIZES), CARD) is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_as_windows_saves_it(path, encoding):
    path.write_text(json.dumps(DOCUMENT, indent=2), encoding, newline="\r\n")
    assert is_tuned()


def test_the_setting_and_its_variable(path, monkeypatch):
    wl.configure(tuning=None)
    assert not is_tuned()
    elsewhere = path.rename(path.with_name("mine.json"))
    wl.configure(tuning=str(elsewhere))
    wl.configure(cache=None)
    assert is_tuned()
    for value, tuned in ((str(elsewhere), True), ("off", False), ("", False)):
        monkeypatch.setenv("WARPLOOM_TUNING", value)
        wl.configure()
        assert is_tuned() == tuned
    with pytest.raises(TypeError, match="tuning must be"):
        wl.configure(tuning=True)


def test_a_change_reaches_the_warm_calls_of_another_thread(path, monkeypatch):
    monkeypatch.setattr(dispatch.fallback, "has_kernel", lambda *_, **__: True)
    monkeypatch.setattr(dispatch, "describe", lambda _: CARD)
    monkeypatch.setattr(dispatch.Runner, "run", lambda runner, *_: runner)
    x, weight = torch.empty(300, 768, dtype=torch.bfloat16), torch.empty(512, 768, dtype=torch.bfloat16)
    with ThreadPoolExecutor(1) as thread:
        tuned = thread.submit(wl.linear, x, weight).result()
        wl.configure(on_miss="compile")
        assert thread.submit(wl.linear, x, weight).result() is tuned
        wl.configure(tuning=None)
        assert thread.submit(wl.linear, x, weight).result().plan.launches[0].kernel != tuned.plan.launches[0].kernel


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not JSON"),
        (b"\xff\xfe\xfd", "not JSON"),
        (changed()[:-9], "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"[]", "another kind of file"),
        (changed(format="warploom-bench"), "another kind of file"),
        (changed(version=2), "version is 2"),
        (changed(version=True), "version is true"),
        (changed(card="h200"), "another GPU, h200"),
        (changed(sms=114), "114 SMs"),
        (changed(linear={}), "linear is {}"),
        (changed(linear=[{}]), "linear[0].problem is missing"),
        (changed(linear=DOCUMENT["linear"] + json.loads(changed("tiling", stages=2))["linear"]), "second tiling"),
        (changed("problem", m="300"), 'problem.m is "300"'),
        (changed("problem", n=[]), "problem.n is []"),
        (changed("problem", dtype=["float16"]), "problem.dtype"),
        (changed("tiling", splits=0), "tiling.splits is 0"),
        (changed("tiling", teams=True), "tiling.teams is true"),
        (changed("tiling", stages=1), "not a valid tiling"),
        (changed("tiling", teams=2), "not a valid tiling"),
        (changed("tiling", splits=5), "not a valid tiling"),
        (changed("tiling", cluster_columns=2), "not a valid tiling"),
        (changed("tiling", fused_norm=True), "not a valid tiling"),
        (changed("tiling", rows=64, columns=128, groups=1, blocks_per_sm=2, few_rows=True, cluster_rows=1), "not a v"),
        (changed("problem", m=100), "not a valid tiling"),
        (changed("problem", bias=True), "not a valid tiling"),
        (changed("problem", weight="transposed"), "not a valid tiling"),
        (changed("problem", weight="strided"), "not a valid tiling"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_reported_once_ignored_and_never_overwritten(path, content, cause):
    problem = problem_of("plain", *SIZES)
    path.write_bytes(content)
    wl.configure()
    with pytest.warns(UserWarning, match=f"{re.escape(str(path))}.*{re.escape(cause)}"):
        assert active.tuned_tiling(problem, CARD) is None
    wl.configure()
    assert active.tuned_tiling(problem, CARD) is None
    with pytest.raises(file.Unusable):
        file.update(path, CARD, {Key.of(problem): CHOICE})
    assert path.read_bytes() == content


@pytest.mark.parametrize(("name", "cause"), [("absent.json", "does not exist"), (".", "cannot be read")])
def test_a_named_file_that_cannot_be_read(tmp_path, name, cause):
    wl.configure(tuning=tmp_path / name)
    with pytest.warns(UserWarning, match=cause):
        call_of("plain", *SIZES)
    assert cause in doctor._tuning().detail


def test_doctor_counts_entries_and_shows_damage(path, monkeypatch):
    monkeypatch.setattr("warploom.bench.machine.why_no_kernels", lambda: "none in this test")
    assert doctor._tuning()[:2] == ("ok", f"{path}: 1 entries")
    path.write_bytes(changed("tiling", stages=1))
    status, detail, _ = doctor._tuning()
    assert status == "warning" and str(path) in detail and "not a valid tiling" in detail


def test_updates_merge_remove_and_keep_a_link(path):
    link, first = path.with_name("link.json"), Key.of(problem_of("plain", *SIZES))
    link.symlink_to(path)
    file.update(link, CARD, {first._replace(m=400): CHOICE})
    assert set(file.read(path, CARD)) == {first, first._replace(m=400)}
    file.update(link, CARD, {first._replace(m=400): None})
    assert json.loads(path.read_text()) == DOCUMENT
    assert link.is_symlink() and set(path.parent.iterdir()) == {path, link}


def test_an_update_keeps_the_keys_that_it_does_not_know(path):
    document, first = copy.deepcopy(DOCUMENT), Key.of(problem_of("plain", *SIZES))
    (entry,) = document["linear"]
    for each in document, entry, entry["problem"], entry["tiling"]:
        each["note"] = "mine"
    path.write_text(json.dumps(document))
    file.update(path, CARD, {first: CHOICE._replace(stages=2), first._replace(m=400): CHOICE})
    entry["tiling"]["stages"] = 2
    (plain,) = DOCUMENT["linear"]
    document["linear"].append(plain | {"problem": plain["problem"] | {"m": 400}})
    assert json.loads(path.read_text()) == document


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("m", [1, 7, 40, 700])
def test_whatever_tune_may_save_loads_as_the_same_tiling(layer, m):
    problem = problem_of(layer, m, 520, 1096)
    variants = [candidates.with_stages(v, most) for v in candidates.tunable_variants(problem) for most in (2, 16)]
    tilings = candidates.tilings_of(problem, variants, CARD)
    assert set(candidates.tilings(problem, CARD)) < set(tilings)
    for tiling in tilings:
        entry = {"problem": Key.of(problem)._asdict(), "tiling": Choice.of(tiling)._asdict()}
        table = file._parse(json.loads(changed(linear=[entry])), CARD)
        assert table[Key.of(problem)].tiling(problem, CARD) == tiling


def test_an_entry_is_passed_over_for_a_problem_that_is_harder_than_its_key(tmp_path):
    def problem(weight):
        call = replace(call_of("plain", 4, 512, 768), norm=wl.Norm.rms(weight, 1e-5))
        return describe_problem(call)

    easy, hard = problem(empty(768)), problem(empty(769)[1:])
    fused = cost.choose(easy, CARD)
    assert fused.variant.a.fused_norm and Key.of(easy) == Key.of(hard)
    file.update(tmp_path / "mine.json", CARD, {Key.of(easy): Choice.of(fused)})
    wl.configure(tuning=tmp_path / "mine.json")
    assert (active.tuned_tiling(easy, CARD), active.tuned_tiling(hard, CARD)) == (fused, None)


def test_a_dry_run_at_another_size_collects_the_tuned_kernel(path):
    with dry_run(H100) as kernels:
        LAYERS["plain"](21, 512, 768)
    assert is_tuned() and plan_linear(call_of("plain", *SIZES), CARD).launches[0].kernel in kernels

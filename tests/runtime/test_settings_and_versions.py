"""wl.configure and its variables, wl.stats, the rule for fallbacks, and the checks on versions."""

import sys
from dataclasses import FrozenInstanceError, replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import warploom as wl
from warploom.runtime import compiler, counters
from warploom.runtime.settings import settings
from warploom.runtime.versions import require


def current():
    return settings.cache, settings.on_miss, settings.disable


def test_configure_changes_only_what_is_given_and_resets_with_nothing(folder, tmp_path):
    wl.configure(on_miss="raise")
    wl.configure(disable=["norm"])
    assert current() == (folder, "raise", {"norm"})
    wl.configure(cache=str(tmp_path), disable="linear")
    assert current() == (tmp_path, "raise", {"linear"})
    wl.configure()
    assert current() == (folder, "compile", set())


def test_a_relative_folder_is_fixed_when_it_is_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    wl.configure(cache="kernels")
    assert settings.cache == tmp_path / "kernels"
    wl.configure(cache="~/kernels")
    assert settings.cache == tmp_path / "home/kernels"


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"on_miss": "ignore"}, ValueError, "on_miss must be 'compile' or 'raise', not 'ignore'"),
        ({"on_miss": None}, ValueError, "on_miss"),
        ({"disable": ["linear", "gemm"]}, ValueError, "disable names 'gemm'.*linear, norm"),
        ({"disable": True}, TypeError, "disable must list"),
        ({"cache": ""}, TypeError, "cache must be"),
        ({"cache": False}, TypeError, "cache must be"),
    ],
)
def test_a_bad_setting_is_named_and_changes_nothing(bad, error, message):
    before = current()
    with pytest.raises(error, match=message):
        wl.configure(**{"cache": None, "on_miss": "raise", "disable": ["norm"]} | bad)
    assert current() == before


def test_a_new_process_reads_the_variables(run, folder):
    code = "from warploom.runtime.settings import settings as s; print(s.cache, s.on_miss, *sorted(s.disable))"
    words = run(code, WARPLOOM_ON_MISS=" Raise", WARPLOOM_DISABLE="norm, LINEAR")
    assert words == [str(folder), "raise", "linear", "norm"]


@pytest.mark.parametrize("name", ["WARPLOOM_ON_MISS", "WARPLOOM_DISABLE"])
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "all")
    with pytest.raises(ValueError, match=f"{name}.*'all'"):
        wl.configure()


@pytest.mark.parametrize(("xdg", "base"), [("/xdg", "/xdg"), ("", "/home/a/.cache"), ("relative", "/home/a/.cache")])
def test_the_default_folder(monkeypatch, xdg, base):
    for name, value in {"WARPLOOM_CACHE": "", "HOME": "/home/a", "XDG_CACHE_HOME": xdg}.items():
        monkeypatch.setenv(name, value)
    wl.configure()
    assert settings.cache == Path(base, "warploom")


@pytest.mark.parametrize(("value", "strict"), [("1", True), ("True", True), ("", False), ("0", False), ("off", False)])
def test_strict_is_read_live(monkeypatch, value, strict):
    monkeypatch.setenv("WARPLOOM_STRICT", value)
    assert settings.strict is strict


def test_fallbacks_are_counted_in_snapshots_and_warn_once_a_reason(monkeypatch):
    monkeypatch.setattr(counters, "_warned", set())
    before = wl.stats()
    with pytest.warns(wl.FallbackWarning, match="linear has no kernel for this call") as caught:
        for reason in "first", "second", "first":
            counters.fall_back("linear", reason)
    assert len(caught) == 2
    monkeypatch.setenv("WARPLOOM_STRICT", "1")
    with pytest.raises(wl.FallbackError, match=r"first.*WARPLOOM_STRICT"):
        counters.fall_back("linear", "first")
    assert wl.stats() == replace(before, fallbacks=before.fallbacks + 3)
    with pytest.raises(FrozenInstanceError):
        before.launches = 0


@pytest.mark.parametrize(
    ("package", "old", "new"),
    [
        ("torch", "2.9.1+cu128", "2.11.0a0+git1234.nv26.01"),
        ("torch", "2.10.0", "3.0"),
        ("transformers", "4.57.1", "5.0.0rc1"),
    ],
)
def test_versions_compare_as_numbers(monkeypatch, package, old, new):
    module = SimpleNamespace(__version__=new)
    monkeypatch.setitem(sys.modules, package, module)
    require(package)
    module.__version__ = old
    with pytest.raises(ImportError, match=f"needs {package} .*pip install --upgrade {package}"):
        require(package)


def missing():
    raise RuntimeError("libnvrtc.so not found\nand a long list of places")


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (None, "cannot be loaded"),
        (SimpleNamespace(nvrtc=SimpleNamespace(nvrtcVersion=missing)), r"\(libnvrtc.so not found\)"),
        (SimpleNamespace(nvrtc=SimpleNamespace(nvrtcVersion=lambda: (0, 12, 4))), "12.4 is older than 12.6"),
    ],
)
def test_a_missing_or_old_nvrtc_says_how_to_mend_it(monkeypatch, bindings, message):
    monkeypatch.setitem(sys.modules, "cuda.bindings", bindings)
    monkeypatch.setattr(compiler, "_nvrtc", compiler._nvrtc.__wrapped__)
    with pytest.raises(compiler.CompilerError, match=f"{message}.*`cu12` or `cu13` extra"):
        compiler.nvrtc_version()

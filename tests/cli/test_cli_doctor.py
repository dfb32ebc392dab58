"""`warploom doctor`, on sound and broken installations."""

import json
import os
import subprocess
import sys

import pytest

from warploom.cli import doctor as command, main
from warploom.runtime.cache import entry_path, fetch
from warploom.runtime.compiler import Kernel
from warploom.runtime.settings import settings


def doctor(capsys, *words):
    code = main(["doctor", "--json", *words])
    return code, json.loads(capsys.readouterr().out)["checks"]


def test_a_sound_installation_passes_and_nothing_is_written(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(settings, "cache", tmp_path / "new")
    code, checks = doctor(capsys)
    assert code == 0
    assert {checks[name]["status"] for name in ("torch", "transformers", "nvrtc", "compile", "cache")} == {"ok"}
    assert not list(tmp_path.iterdir())


def test_damaged_entries_are_counted_and_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(settings, "cache", tmp_path)
    kernels = [Kernel(name, f'extern "C" __global__ void {name}() {{}}') for name in "ab"]
    for kernel in kernels:
        fetch(kernel)
    entry_path(kernels[0]).write_bytes(b"")
    cache = doctor(capsys)[1]["cache"]
    assert "2 entries, 1 damaged" in cache["detail"] and entry_path(kernels[0]).name in cache["mend"]


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setattr(settings, "cache", tmp_path / "file" / "cache")
    cache = doctor(capsys)[1]["cache"]
    assert "not writable" in cache["detail"] and "WARPLOOM_CACHE" in cache["mend"]


def test_no_driver_is_a_fault_only_if_a_gpu_is_required(monkeypatch, capsys):
    monkeypatch.setattr(command, "_driver_version", lambda: None)
    assert doctor(capsys)[0] == 0
    assert doctor(capsys, "--require-gpu")[0] == 1


def test_a_driver_older_than_nvrtc(monkeypatch, capsys):
    monkeypatch.setattr(command, "_driver_version", lambda: (11, 8))
    monkeypatch.setattr(command, "_has_gpu", lambda: True)
    code, checks = doctor(capsys)
    assert code == 1 and "update the driver" in checks["pairing"]["mend"] and checks["launch"]["status"] == "skipped"


@pytest.mark.parametrize(("version", "lost"), [((12, 2), 2), ((12, 3), 1), ((12, 4), 1), ((12, 5), 0), ((13, 0), 0)])
def test_it_says_what_an_older_driver_lacks(version, lost, monkeypatch):
    monkeypatch.setattr(command, "_driver_version", lambda: version)
    status, detail, _ = command._features()
    assert status == ("warning" if lost else "ok")
    assert ("12.5, compute groups" in detail) + ("12.3, kernels do not overlap" in detail) == lost


@pytest.mark.parametrize(("check", "driver"), [("nvrtc", None), ("pairing", (11, 8))])
def test_what_only_kernels_need_is_no_fault_on_a_cpu(check, driver, monkeypatch, capsys):
    def missing():
        raise RuntimeError("NVRTC cannot be loaded")

    monkeypatch.setattr(command, "_driver_version", lambda: driver)
    monkeypatch.setattr(command, "_has_gpu", lambda: False)
    if not driver:
        monkeypatch.setattr(command, "_nvrtc", missing)
    code, checks = doctor(capsys)
    assert (code, checks[check]["status"]) == (0, "warning") and checks[check]["mend"]
    assert doctor(capsys, "--require-gpu")[1][check]["status"] == "fault"


@pytest.mark.parametrize(
    ("variables", "faults"),
    [
        ({}, ["torch", "transformers", "nvrtc"]),
        ({"WARPLOOM_ON_MISS": "x"}, ["torch", "transformers", "settings", "nvrtc"]),
    ],
)
def test_it_runs_with_torch_broken_transformers_old_and_nvrtc_missing(variables, faults, tmp_path):
    (tmp_path / "torch.py").write_text("print('noise'); raise OSError('libcudart.so: cannot open')")
    (tmp_path / "transformers.py").write_text("__version__ = '4.0.0'")
    program = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); sys.modules['cuda.bindings'] = None\n"
        "from warploom.cli import doctor, main; doctor._has_gpu = lambda: True; sys.exit(main(['doctor', '--json']))"
    )
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | variables, capture_output=True)
    checks = json.loads(done.stdout)["checks"]
    assert done.returncode == 1
    assert [name for name, check in checks.items() if check["status"] == "fault" and check["mend"]] == faults
    assert "libcudart" in checks["torch"]["detail"] and "4.0.0" in checks["transformers"]["detail"]


@pytest.mark.gpu
def test_a_kernel_is_really_launched(capsys):
    code, checks = doctor(capsys, "--require-gpu")
    assert (code, checks["launch"]["status"]) == (0, "ok") and command._has_gpu(), checks

"""The cache and the import, as other processes see them."""

import os
import shutil
import signal
import tempfile
import textwrap
from pathlib import Path

import pytest

from warploom.runtime.cache import read_entry
from warploom.runtime.compiler import PACKAGE

PRELUDE = """
import hashlib, os, sys, warnings
import warploom as wl
from warploom.runtime.cache import fetch
from warploom.runtime.compiler import Kernel, compile_kernel

def tiny(value):
    return Kernel("tiny", '#include "include/types.cuh"\\nextern "C" __global__ void tiny(int* p) { *p = %s; }' % value)

def report(*values):
    with warnings.catch_warnings(record=True, action="always") as caught:
        cubins = [fetch(tiny(value)) for value in values]
    print(wl.stats().compiles, len(caught), hashlib.sha256(b"".join(sorted(cubins))).hexdigest())

def become_a_stranger():
    compile_kernel(tiny(0))  # loads NVRTC and the headers while they can still be read
    if os.getuid() == 0:  # whom no permission stops
        os.setgroups([])
        os.setgid(54321)
        os.setuid(54321)
"""


def script(body):
    return PRELUDE + textwrap.dedent(body)


@pytest.fixture
def public():
    """A folder that another user can reach, as pytest's own are not."""
    with tempfile.TemporaryDirectory(prefix="warploom-public-") as name:
        os.chmod(name, 0o755)
        yield Path(name)


def test_eight_processes_race_on_a_cold_folder(start, folder):
    racers = [start(script("compile_kernel(tiny(0)); print(flush=True); input(); report(1)")) for _ in range(8)]
    for racer in racers:
        assert racer.stdout.readline() == "\n", racer.stderr.read()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    reports = [racer.communicate(timeout=120)[0].split() for racer in racers]
    assert [racer.returncode for racer in racers] == [0] * 8
    assert {(warnings, digest) for _, warnings, digest in reports} == {("0", reports[0][2])}
    (entry,) = folder.iterdir()
    assert read_entry(entry)


@pytest.mark.parametrize("stalled", ["warploom.runtime.cache.compile_kernel", "pathlib.Path.replace"])
def test_a_process_stalled_and_then_killed_holds_up_no_other(start, run, folder, stalled):
    victim = start(
        script(f"""
        import pathlib, warploom
        {stalled} = lambda *_: input("stalled\\n")
        report(1)
        """)
    )
    assert victim.stdout.readline() == "stalled\n"
    assert run(script("report(2)"))[:2] == ["1", "0"]
    victim.kill()
    assert victim.wait() == -signal.SIGKILL
    assert run(script("report(1, 2, 1)"))[:2] == ["1", "0"]
    assert [bool(read_entry(entry)) for entry in folder.glob("*.kernel")] == [True, True]


def test_a_read_only_cache_is_used_and_a_miss_warns_once(run, public):
    _, _, digest = run(script("os.umask(0o022); report(1)"), WARPLOOM_CACHE=public)
    entries = list(public.iterdir())
    public.chmod(0o555)
    words = run(script("become_a_stranger(); report(1); report(2, 3)"), WARPLOOM_CACHE=public)
    assert words[:5] == ["0", "0", digest, "2", "1"]
    assert list(public.iterdir()) == entries


def test_an_unwritable_home_warns_once_and_the_variable_overrides_it(run, public):
    home, chosen = public / "home", public / "chosen"
    home.mkdir(0o555)
    chosen.mkdir()
    chosen.chmod(0o777)
    code, variables = script("become_a_stranger(); report(1, 2)"), {"HOME": home, "XDG_CACHE_HOME": None}
    assert run(code, WARPLOOM_CACHE=None, **variables)[:2] == ["2", "1"]
    assert run(code, WARPLOOM_CACHE=chosen, **variables)[:2] == ["2", "0"]
    assert len(list(chosen.iterdir())) == 2


def test_a_user_with_no_home_gets_a_warning_and_no_litter(run, public):
    public.chmod(0o777)
    code = script("""
        import pwd
        pwd.getpwuid = {}.__getitem__
        wl.configure()
        become_a_stranger()
        report(1, 2)
    """)
    assert run(code, cwd=public, HOME=None, XDG_CACHE_HOME=None, WARPLOOM_CACHE=None)[:2] == ["2", "1"]
    assert not list(public.iterdir())


def test_no_toolkit_is_needed(run, tmp_path):
    assert run(script("report(1)"), PATH=tmp_path, CUDA_HOME=None, CUDA_PATH=None)[:2] == ["1", "0"]


def test_keys_depend_on_neither_the_packages_place_nor_the_order_of_calls(start, tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "site" / "warploom", copy_function=shutil.copyfile)
    code = """
        import torch, warploom as wl
        from warploom.runtime.compiler import fingerprint
        from warploom.runtime.target import H100
        from warploom.runtime.plan import dry_run

        x = torch.empty(64, 64, dtype=torch.float16)
        calls = [
            lambda: wl.linear(x, (x, x), norm=wl.Norm.rms(x[0], 1e-5), gated=True, activation="silu"),
            lambda: wl.linear(x, x, x[0], epilogue=lambda h, a: h.tanh() * a + 2, operands=(x,)),
        ]
        with dry_run(H100) as kernels:
            for call in calls[::{}]:
                call()
        print(wl.__file__, *sorted(map(fingerprint, kernels)))
    """
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    children = start(code.format(1), PYTHONHASHSEED=1), start(code.format(-1), PYTHONHASHSEED=2, PYTHONPATH=path)
    (here, *keys), (there, *same_keys) = (child.communicate(timeout=120)[0].split() for child in children)
    assert Path(there).is_relative_to(tmp_path)
    assert here != there
    assert keys
    assert keys == same_keys


def test_import_loads_no_torch_makes_no_cuda_call_and_writes_no_file(run, tmp_path):
    code = """
        import sys
        import warploom as wl

        def loaded(*names):
            return any(module.startswith(names) for module in sys.modules)

        wl.configure(on_miss="raise"), wl.stats(), wl.FallbackWarning
        print(loaded("torch", "cuda", "numpy"))
        import torch

        wl.linear(torch.ones(2, 8), torch.ones(8, 8), norm=wl.Norm.rms(None, 1e-5))
        print(torch.cuda.is_initialized(), loaded("warploom.runtime.driver", "transformers"))
    """
    assert run(code, cwd=tmp_path, HOME=tmp_path, XDG_CACHE_HOME=None, WARPLOOM_CACHE=None) == ["False"] * 3
    assert not list(tmp_path.iterdir())


def test_importing_every_name_asks_nothing_of_cuda(run):
    """Even torch.cuda.is_available() starts the driver, which a forked child then cannot use. Inductor may call it."""
    code = """
        import sys, torch
        asked = []
        torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = lambda: asked.append(1)
        from warploom import *
        print(len(asked), "torch._inductor.compile_fx" in sys.modules)
    """
    assert run(code) == ["0", "False"]


@pytest.mark.gpu
def test_a_child_that_is_forked_after_the_import_uses_the_gpu(run):
    code = """
        import os, torch
        from warploom import *
        if os.fork():
            os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
        x = torch.ones(8, 64, dtype=torch.float16, device="cuda")
        print(linear(x, x).eq(64).all().item(), stats().launches > 0)
    """
    assert run(code) == ["True", "True"]


def test_an_old_torch_is_named_on_first_use(start, tmp_path):
    (tmp_path / "torch.py").write_text('__version__ = "2.9.1+cu128"')
    output, errors = start("import warploom as wl; print('imported'); wl.linear", cwd=tmp_path).communicate(timeout=120)
    assert output == "imported\n"
    assert "needs torch 2.11 or newer, but 2.9.1+cu128 is installed" in errors

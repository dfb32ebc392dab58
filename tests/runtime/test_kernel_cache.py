"""The disk cache and its key, within one process."""

import errno
import hashlib
import os
import warnings
from pathlib import Path

import pytest

import warploom as wl
from warploom.runtime import cache, compiler
from warploom.runtime.arch import SM90
from warploom.runtime.cache import CacheMiss, entry_path, fetch, read_entry
from warploom.runtime.compiler import CompilerError, Kernel, compile_kernel, fingerprint


def tiny(value=1):
    return Kernel("tiny", f'extern "C" __global__ void tiny(int* p) {{ *p = {value}; }}')


def compiles_for(*kernels):
    before = wl.stats().compiles
    assert all(fetch(kernel).startswith(b"\x7fELF") for kernel in kernels)
    return wl.stats().compiles - before


def test_a_kernel_is_compiled_once_and_namesakes_stay_apart(folder):
    assert compiles_for(tiny(1), tiny(2)) == 2
    assert compiles_for(tiny(2), tiny(1)) == 0
    assert fetch(tiny(1)) == compile_kernel(tiny(1)).cubin != fetch(tiny(2))
    assert set(folder.iterdir()) == {entry_path(tiny(1)), entry_path(tiny(2))}


def flipped(entry, index):
    changed = bytearray(entry)
    changed[index] ^= 1
    return changed


DAMAGE = {
    "emptied": lambda entry: b"",
    "halved": lambda entry: entry[: len(entry) // 2],
    "header only": lambda entry: entry[:50],
    "zeroed": lambda entry: bytes(len(entry)),
    "extended": lambda entry: entry + b"\0",
    "magic flipped": lambda entry: flipped(entry, 0),
    "checksum flipped": lambda entry: flipped(entry, 30),
    "cubin flipped": lambda entry: flipped(entry, -1),
    "later format": lambda entry: entry.replace(b"kernel 1\n", b"kernel 2\n", 1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(damage):
    fetch(tiny())
    path = entry_path(tiny())
    sound = path.read_bytes()
    path.write_bytes(DAMAGE[damage](sound))
    assert compiles_for(tiny()) == 1
    assert path.read_bytes() == sound


def test_an_entry_under_another_kernels_name_is_not_trusted():
    first = fetch(tiny(1))
    entry_path(tiny(1)).rename(entry_path(tiny(2)))
    assert fetch(tiny(2)) == compile_kernel(tiny(2)).cubin != first


def test_format_version_1_is_read_and_written(folder):
    def entry(key, cubin):
        return b"warploom-kernel 1\n" + hashlib.sha256(key.encode("ascii") + cubin).digest() + cubin

    folder.mkdir()
    first, second = fingerprint(tiny(1)), fingerprint(tiny(2))
    (folder / f"{first}.kernel").write_bytes(entry(first, b"stored earlier"))
    assert fetch(tiny(1)) == b"stored earlier"
    cubin = fetch(tiny(2))
    assert (folder / f"{second}.kernel").read_bytes() == entry(second, cubin)


def test_a_moved_cache_still_hits(folder, tmp_path):
    fetch(tiny())
    wl.configure(cache=folder.rename(tmp_path / "moved"))
    os.utime(entry_path(tiny()), (0, 0))
    assert compiles_for(tiny()) == 0


def test_memory_only_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wl.configure(cache=None)
    assert compiles_for(tiny()) == 1
    assert not list(tmp_path.iterdir())


def test_a_full_disk_warns_once_and_leaves_no_fragment(folder, monkeypatch):
    write = Path.write_bytes

    def write_half(path, data):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.warns(UserWarning, match="No space left.*WARPLOOM_CACHE") as caught:
        assert compiles_for(tiny(1), tiny(2)) == 2
    assert len(caught) == 1
    assert not list(folder.iterdir())


def test_a_file_where_the_folder_should_be(folder):
    folder.write_text("mine")
    with pytest.warns(UserWarning, match="cannot write its kernel cache"):
        assert compiles_for(tiny()) == 1
    assert folder.read_text() == "mine"


def test_an_entry_is_never_visible_half_written(monkeypatch):
    write, visible = Path.write_bytes, []

    def watch(path, data):
        write(path, data)
        visible.append(entry_path(tiny()).exists())

    monkeypatch.setattr(Path, "write_bytes", watch)
    assert fetch(tiny()) == read_entry(entry_path(tiny()))
    assert visible == [False]


def test_on_miss_raise_serves_hits_and_compiles_nothing(folder):
    fetch(tiny(1))
    wl.configure(on_miss="raise")
    before = wl.stats()
    assert compiles_for(tiny(1)) == 0
    with pytest.raises(CacheMiss, match=f"tiny.*{folder}.*warploom compile"):
        fetch(tiny(2))
    entry_path(tiny(1)).write_bytes(b"")
    with pytest.raises(CacheMiss):
        fetch(tiny(1))
    assert wl.stats() == before
    assert fetch(tiny(2), on_miss="compile") == fetch(tiny(2))


def test_a_refused_kernel_is_reported_and_not_stored(folder):
    with warnings.catch_warnings(action="error"), pytest.raises(CompilerError, match=r"(?s)tiny.*undeclared_name"):
        fetch(tiny("undeclared_name"))
    assert not list(folder.glob(f"*{cache.SUFFIX}"))


def test_the_key_covers_source_nested_headers_flags_and_compiler(monkeypatch):
    headers = {"outer.cuh": '#include "inner.cuh"\n', "inner.cuh": '#include "outer.cuh"\n', "unused.cuh": ""}
    monkeypatch.setattr(compiler, "_header", headers.__getitem__)
    kernel = Kernel("tiny", '#include "outer.cuh"\n')
    keys = [fingerprint(kernel)]
    headers["unused.cuh"] += " "
    assert fingerprint(kernel) == keys[0]

    keys += [fingerprint(kernel._replace(name="other")), fingerprint(kernel._replace(source=kernel.source + " "))]
    for name in "outer.cuh", "inner.cuh":
        headers[name] += " "
        keys.append(fingerprint(kernel))
    keys.append(fingerprint(kernel, SM90._replace(name="sm_90")))
    monkeypatch.setattr(compiler, "OPTIONS", (*compiler.OPTIONS, "-lineinfo"))
    keys.append(fingerprint(kernel))
    for version in (98, 0), (98, 1), (99, 1):
        monkeypatch.setattr(compiler, "nvrtc_version", lambda version=version: version)
        keys.append(fingerprint(kernel))
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(("version", "passed"), [((12, 6), False), ((12, 8), False), ((12, 9), True), ((13, 0), True)])
def test_nvrtcs_own_cache_is_turned_off_where_it_has_one(monkeypatch, version, passed):
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: version)
    assert ("--no-cache" in compiler.options(SM90)) == passed


def test_a_second_compile_still_has_ptxas_report():
    assert all("registers" in compile_kernel(tiny()).log for _ in range(2))

"""Compiled kernels on disk, shared by any number of processes.

An entry is MAGIC, a SHA-256 of its fingerprint and cubin, then the cubin. Entries appear by rename and there are no
locks, so a process that dies leaves nothing for another to wait on; two that race both compile and either one wins.
"""

import hashlib
import os
import warnings
from pathlib import Path

from warploom.runtime.arch import SM90, Arch
from warploom.runtime.compiler import Kernel, compile_kernel, fingerprint
from warploom.runtime.counters import counters
from warploom.runtime.files import write_file
from warploom.runtime.settings import settings

FORMAT_VERSION = 1
MAGIC = f"warploom-kernel {FORMAT_VERSION}\n".encode()
SUFFIX = ".kernel"
_HEADER_BYTES = len(MAGIC) + hashlib.sha256().digest_size
_unwritable: set[Path] = set()


class CacheMiss(RuntimeError):
    """A kernel is not in the cache, and on_miss is "raise"."""


def _header(path: Path, cubin: bytes) -> bytes:
    return MAGIC + hashlib.sha256(path.stem.encode() + cubin).digest()


def read_entry(path: Path) -> bytes | None:
    """The cubin, or None if the entry is absent, unreadable or damaged."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    cubin = entry[_HEADER_BYTES:]
    return cubin if entry[:_HEADER_BYTES] == _header(path, cubin) else None


def _write_entry(path: Path, cubin: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, _header(path, cubin) + cubin)
    except OSError as error:
        if path.parent not in _unwritable:
            _unwritable.add(path.parent)
            warnings.warn(
                f"warploom cannot write its kernel cache in {path.parent} ({os.strerror(error.errno or 0)}), so new "
                "kernels stay in memory; set WARPLOOM_CACHE to a writable folder",
                stacklevel=2,
            )


def entry_path(kernel: Kernel, arch: Arch = SM90) -> Path | None:
    return settings.cache and settings.cache / f"{fingerprint(kernel, arch)}{SUFFIX}"


def fetch(kernel: Kernel, arch: Arch = SM90, *, on_miss: str | None = None) -> bytes:
    """The kernel's cubin, from the disk or else compiled and stored."""
    path = entry_path(kernel, arch)
    if path and (cubin := read_entry(path)):
        return cubin
    if (on_miss or settings.on_miss) == "raise":
        raise CacheMiss(
            f"this call needs a {kernel.name} kernel that is not in the cache ({settings.cache}), and on_miss is "
            "'raise': fill the cache with `warploom compile` under the same NVRTC, or set on_miss='compile'"
        )
    cubin = compile_kernel(kernel, arch).cubin
    counters.compiles += 1
    if path:
        _write_entry(path, cubin)
    return cubin

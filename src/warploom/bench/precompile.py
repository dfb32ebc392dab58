"""Filling the kernel cache, on every core."""

import contextlib
import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from warploom.bench import Refusal, progress
from warploom.runtime.cache import entry_path, fetch, read_entry
from warploom.runtime.compiler import Kernel
from warploom.runtime.settings import configure, settings
from warploom.runtime.target import Target


def precompile(kernels: Iterable[Kernel], target: Target, *ignored: type[Exception]) -> None:
    """Fill the cache. Ignore errors only where the kernel's user will meet them again, and report them."""

    def compile_one(kernel: Kernel) -> None:
        with contextlib.suppress(*ignored):
            fetch(kernel, target.arch, on_miss="compile")

    longest_first = sorted(set(kernels), key=lambda kernel: -len(kernel.source))
    progress(f"Compiling what the cache lacks of {len(longest_first)} kernels ...")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # an interrupted `map` cancels the rest
        for done, _ in enumerate(pool.map(compile_one, longest_first), 1):
            if done % 10 == 0:
                progress(f"[{done}/{len(longest_first)}] kernels ready")


def writable_cache(chosen: Path | None) -> Path:
    """A library call would carry on in memory, but for `warploom compile` the files are the whole point."""
    configure(cache=chosen or settings.cache)
    if (folder := settings.cache) is None:
        raise Refusal("the cache is in memory only: name a folder with --cache")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Refusal(f"cannot write the cache in {folder} ({error.strerror}): name another with --cache") from error
    return folder


def fill_cache(kernels: set[Kernel], target: Target) -> int:
    """Returns how many the cache lacked."""

    def absent() -> list[Kernel]:
        return [kernel for kernel in kernels if not ((path := entry_path(kernel, target.arch)) and read_entry(path))]

    precompile(missing := absent(), target)
    if lost := absent():
        raise Refusal(f"{len(lost)} of {len(kernels)} kernels could not be written to the cache; is its disk full?")
    return len(missing)

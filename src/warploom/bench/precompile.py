"""Compiling many kernels at once, on every core."""

import contextlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from warploom.bench import progress
from warploom.runtime.cache import fetch
from warploom.runtime.compiler import Kernel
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

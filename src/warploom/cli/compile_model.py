"""`warploom compile`."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from warploom.bench import Refusal
from warploom.cli import options
from warploom.cli.output import Outcome

if TYPE_CHECKING:
    from warploom.runtime.compiler import Kernel
    from warploom.runtime.target import Target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_quantize(parser)
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="default: $WARPLOOM_CACHE, or ~/.cache/warploom")
    parser.add_argument("--card", help="such as h100-pcie or h200 (default: this machine's Hopper GPU, or h100-sxm)")


def _target(name: str | None) -> "Target":
    from warploom.bench.machine import current_target, why_no_kernels
    from warploom.runtime.target import CARDS, H100

    if name is None:
        return H100 if why_no_kernels() else current_target()
    if name.lower() not in CARDS:
        raise Refusal(f"--card is {name!r}, but must be one of {', '.join(CARDS)}")
    return CARDS[name.lower()]


def _writable_cache(chosen: Path | None) -> Path:
    """A library call would carry on in memory, but here the files are the whole point."""
    from warploom.runtime.settings import configure, settings

    configure(cache=chosen or settings.cache)
    if (folder := settings.cache) is None:
        raise Refusal("the cache is in memory only: name a folder with --cache")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Refusal(f"cannot write the cache in {folder} ({error.strerror}): name another with --cache") from error
    return folder


def _fill(kernels: "set[Kernel]", target: "Target") -> int:
    """Returns how many the cache lacked."""
    from warploom.bench.precompile import precompile
    from warploom.runtime.cache import entry_path, read_entry

    def absent() -> "list[Kernel]":
        return [kernel for kernel in kernels if not ((path := entry_path(kernel, target.arch)) and read_entry(path))]

    precompile(missing := absent(), target)
    if lost := absent():
        raise Refusal(f"{len(lost)} of {len(kernels)} kernels could not be written to the cache; is its disk full?")
    return len(missing)


def run(arguments: argparse.Namespace) -> Outcome:
    from warploom.bench import machine, models

    start, target, nvrtc = time.perf_counter(), _target(arguments.card), machine.nvrtc_release()
    checkpoint = models.find(arguments.model, arguments.dtype)
    folder, dtype = _writable_cache(arguments.cache), checkpoint.dtype_name

    from warploom.cli.model_kernels import kernels_for

    kernels = kernels_for(checkpoint, target, arguments.quantize)
    compiled = _fill(kernels, target)
    data = {
        "model": checkpoint.name,
        "dtype": dtype,
        "quantize": arguments.quantize,
        "card": target.name,
        "nvrtc": nvrtc,
        "cache": str(folder),
        "kernels": len(kernels),
        "compiled": compiled,
        "seconds": time.perf_counter() - start,
    }
    scheme = f" with {arguments.quantize}" if arguments.quantize else ""
    lines = [
        f"{checkpoint.name} in {dtype}{scheme} needs {len(kernels)} kernels on {target.name}: "
        f"{compiled} compiled, {len(kernels) - compiled} already there.",
        f"To use them, run with WARPLOOM_CACHE={folder} and NVRTC {nvrtc}.",
    ]
    return Outcome(data, lines)

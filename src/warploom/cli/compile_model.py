"""`warploom compile`."""

import argparse
import time
from pathlib import Path

from warploom.cli import options
from warploom.cli.output import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_quantize(parser)
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="default: $WARPLOOM_CACHE, or ~/.cache/warploom")
    parser.add_argument("--card", help="such as h100-pcie or h200 (default: this machine's Hopper GPU, or h100-sxm)")


def run(arguments: argparse.Namespace) -> Outcome:
    from warploom.bench import machine, models, precompile

    start, target, nvrtc = time.perf_counter(), machine.target_named(arguments.card), machine.nvrtc_release()
    checkpoint = models.find(arguments.model, arguments.dtype, quantized=True)
    folder, dtype = precompile.writable_cache(arguments.cache), checkpoint.dtype_name

    from warploom.cli.model_kernels import kernels_for

    kernels = kernels_for(checkpoint, target, arguments.quantize)
    compiled = precompile.fill_cache(kernels, target)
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

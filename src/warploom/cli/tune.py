"""`warploom tune`."""

import argparse
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from warploom.bench import Refusal, one_line, refusing
from warploom.cli import options
from warploom.cli.output import Outcome
from warploom.runtime.files import check_writable

if TYPE_CHECKING:
    from warploom.ops.linear.api import LinearCall
    from warploom.runtime.target import Target

DEFAULT_BATCH = 8


def _gemm_shape(text: str) -> tuple[int, ...]:
    if len(sizes := options.shape(text)) != 3:
        raise argparse.ArgumentTypeError(f"{text!r} is not MxNxK, such as 512x4096x1024")
    return sizes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, options.positive
    add("model", metavar="MODEL", nargs="?", help="a Hugging Face name, or a folder from save_pretrained")
    add("--shape", type=_gemm_shape, action="append", default=[], help="MxNxK of a plain GEMM; may be repeated")
    options.add_dtype(parser, "default: bfloat16, or float16 with a MODEL whose checkpoint is not bfloat16")
    add("--batch", type=positive, action="append", help=f"of MODEL; may be repeated (default: {DEFAULT_BATCH})")
    add("--length", type=positive, action="append", help="tokens (default: 128), or an image's side; may be repeated")
    add("--output", type=Path, metavar="FILE", help="the tuning file to merge into (default: the one that runs use)")


def _destination(chosen: Path | None, target: "Target") -> Path:
    """Checked before the sweep, which may take minutes."""
    from warploom.gemm.tuning import active, file

    if (path := Path(os.path.expanduser(chosen)).absolute() if chosen else active.path_for(target)) is None:
        raise Refusal("tuning is turned off, so there is no file to save to: name one with --output")
    if os.path.exists(path) and not os.path.isfile(path):  # reading a pipe could wait for ever
        raise Refusal(f"will not overwrite {path}: only a regular file can be merged into; name another with --output")
    try:
        file.read(path, target)
    except file.Unusable as error:
        raise Refusal(f"will not overwrite {path}: {error}; remove it, or name another with --output") from error
    try:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"cannot write {path} ({error.strerror}): name another file with --output") from error
    check_writable(path)
    return path


def _calls(arguments: argparse.Namespace, target: "Target") -> "list[LinearCall]":
    import torch

    from warploom.bench.harness import plain_call

    dtype, calls = getattr(torch, arguments.dtype or "bfloat16"), []
    if arguments.model:
        from warploom.bench import models

        checkpoint = models.find(arguments.model, arguments.dtype)
        lengths = [checkpoint.length(asked) for asked in arguments.length or [None]]
        dtype = checkpoint.dtype

        from warploom.cli.model_kernels import calls_of

        if not (calls := calls_of(checkpoint, target, arguments.batch or [DEFAULT_BATCH], lengths)):
            raise Refusal(f"{checkpoint.name} has no linear layer that warploom runs")
    for m, n, k in arguments.shape:
        with refusing(ValueError, TypeError, RuntimeError, prefix=f"--shape {m}x{n}x{k} is too large: "):
            calls.append(plain_call(m, n, k, dtype, target))
    return calls


def run(arguments: argparse.Namespace) -> Outcome:
    if not arguments.model and not arguments.shape:
        raise Refusal("name a MODEL, or give --shape MxNxK")
    if not arguments.model and (arguments.batch or arguments.length):
        raise Refusal("--batch and --length describe a MODEL's input; a --shape gives its rows as M")

    from warploom.bench import autotune, machine
    from warploom.cli.tune_report import report
    from warploom.gemm.tuning import file

    target = machine.current_target("tuning")
    host, path = machine.describe_machine(), _destination(arguments.output, target)
    with warnings.catch_warnings():  # finding the calls plans them, perhaps with a file that this run is about to make
        warnings.filterwarnings("ignore", "warploom ignores the tuning file")
        calls = _calls(arguments, target)
    sweeps = autotune.tune(calls, target)
    unsaved = None
    try:
        file.update(path, target, {each.key: each.winner for each in sweeps if not each.fault})
    except (file.Unusable, OSError) as error:  # the measurements are still worth showing
        unsaved = one_line(error)
    return report(sweeps, host, target, path, unsaved)

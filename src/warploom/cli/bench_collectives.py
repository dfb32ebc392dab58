"""`warploom bench collectives`."""

import argparse
import os
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from warploom.bench import Refusal, collectives_report, refusing
from warploom.bench.collectives_report import PROGRAMS, REDUCTIONS, Request
from warploom.cli import options
from warploom.cli.output import Outcome
from warploom.planner.units import format_size

NAME = "collectives"
OPTIONS = tuple(field.name for field in fields(Request) if field.name != "dtype")
_MOST_RANKS, _MOST_ITERS = 8, 10_000
_ALGORITHMS = ("auto", "one_shot", "two_shot", "ring", "nvls")


def _choice(choices: Collection[str]) -> dict[str, Any]:
    return {"type": options.one_of(choices), "choices": choices}  # --help lists them


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(f"options of `bench {NAME}`").add_argument
    smallest, largest = format_size(Request.min_bytes), format_size(Request.max_bytes)
    add("--collective", **_choice(PROGRAMS), help=f"default: {Request.collective}")
    add("-b", "--min-bytes", type=options.size, metavar="SIZE", help=f"such as 8, 16K or 256MiB (default: {smallest})")
    add("-e", "--max-bytes", type=options.size, metavar="SIZE", help=f"default: {largest}")
    add("-f", "--factor", type=options.positive, help=f"from one size to the next (default: {Request.factor})")
    add("--op", **_choice(("sum", "avg", "max", "min")), help=f"default: {Request.op}")
    add("--algorithm", **_choice(_ALGORITHMS), help=f"of warploom's all_reduce (default: {Request.algorithm})")
    add("--iters", type=options.positive, help="calls in a reading (default: 200, and fewer for large sizes)")
    add("--ranks", type=options.positive, help=f"how many share the GPU, without torchrun (default: {_MOST_RANKS})")
    add("--eager", action="store_true", default=None, help="time calls from Python, not a CUDA graph's replay")
    add("--symmetric", action="store_true", default=None, help="use buffers from comm.empty, not ordinary tensors")


def _request(arguments: argparse.Namespace) -> Request:
    given = options.given(arguments, (*OPTIONS, "dtype"))
    # A bound that is not given makes way for the one that is.
    given.setdefault("min_bytes", min(Request.min_bytes, given.get("max_bytes", Request.max_bytes)))
    given.setdefault("max_bytes", max(Request.max_bytes, given["min_bytes"]))
    request = Request(**given)
    if request.min_bytes > request.max_bytes:
        raise Refusal(f"--min-bytes {request.min_bytes} is above --max-bytes {request.max_bytes}")
    if request.factor < 2:
        raise Refusal("--factor must be 2 or more")
    if request.ranks is not None and not 2 <= request.ranks <= _MOST_RANKS:
        raise Refusal(f"--ranks must be from 2 to {_MOST_RANKS}, not {request.ranks}")
    if (request.iters or 0) > _MOST_ITERS:
        raise Refusal(f"--iters must be at most {_MOST_ITERS}, not {request.iters}")
    if "op" in given and request.collective not in REDUCTIONS:
        raise Refusal(f"--op does not apply to {request.collective}, which reduces nothing")
    if request.algorithm != "auto" and request.collective != "all_reduce":
        raise Refusal(f"--algorithm applies only to all_reduce, not to {request.collective}")
    if request.algorithm == "nvls" and request.op != "sum":
        raise Refusal(f"--algorithm nvls takes only --op sum, not {request.op}")
    return request


def run(arguments: argparse.Namespace) -> Outcome:
    request = _request(arguments)
    from warploom.bench import collectives
    from warploom.comm.faults import CommunicatorError

    with refusing(CommunicatorError):
        sweeps = collectives.run(request)
    failed = any(sweep.wrong for sweep in sweeps)
    if len(sweeps) > 1 and os.environ["RANK"] != "0":
        raise SystemExit(0)  # rank 0 reports, and torchrun would stop it if another failed first
    return Outcome(collectives_report.as_dict(*sweeps), [collectives_report.as_text(*sweeps)], failed)

"""`warploom bench`."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from warploom.bench import SUITES, Refusal, record
from warploom.bench.record import OURS, Result, Run
from warploom.cli import bench_collectives, bench_serve, options
from warploom.cli.output import Outcome, Part, facts, table

_HEADERS = ("case", "peers, us", "warploom, us", "speed-up", "rate", "extra MiB", "compile, s")
_SUITE_OPTIONS = ("shape", "save", "load", "baseline", "chart")
_ALONE = {module.NAME: module for module in (bench_collectives, bench_serve)}  # with their own options and reports


def _tolerance(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a fraction from 0 up to 1, such as 0.1")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    suites = f"any of {', '.join(SUITES)} (default: all); or {' or '.join(_ALONE)}, alone"
    add("suites", nargs="*", type=options.one_of((*SUITES, *_ALONE)), metavar="SUITE", help=suites)
    add("--shape", type=options.shape, action="append", default=[], help="MxNxK, or a suite's own form; repeatable")
    options.add_dtype(parser, "default: bfloat16", (*options.DTYPES, "float32"))
    add("--save", type=Path, metavar="FILE", help="write the run as JSON")
    add("--load", type=Path, metavar="FILE", help="show a saved run in place of timing; needs no GPU")
    add("--baseline", type=Path, metavar="FILE", help="exit with 1 if anything is worse than in this saved run")
    add("--tolerance", type=_tolerance, default=0.1, help="the fraction by which it may be worse (default: 0.1)")
    add("--chart", type=Path, metavar="FILE", help="draw the speed-ups as .png, .svg or .pdf")
    for module in _ALONE.values():
        module.add_arguments(parser)


def _refuse_options(arguments: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    for name in names:
        if getattr(arguments, name):
            raise Refusal(f"--{name.replace('_', '-')} {reason}")


def _obtain(arguments: argparse.Namespace) -> Run:
    if not arguments.load:
        from warploom.bench import runner, suite

        return runner.run_entries(suite.select(arguments.suites, arguments.shape), arguments.dtype or "bfloat16")
    saved = record.load(arguments.load)
    saved.results = [
        result
        for result in saved.results
        if (not arguments.suites or result.suite in arguments.suites)
        and (not arguments.shape or tuple(result.shape) in arguments.shape)
        and arguments.dtype in (None, result.dtype)
    ]
    if not saved.results:
        raise Refusal(f"{arguments.load} has no case of the chosen suites, shapes and dtype")
    return saved


def _rate(result: Result) -> str:
    if result.method != "graph":
        return ""
    seconds = result.microseconds[OURS] / 1e6
    if result.flops > 200 * result.nbytes:  # about where a Hopper GPU stops waiting for memory
        return f"{result.flops / seconds / 1e12:.0f} TFLOP/s"
    return f"{result.nbytes / seconds / 1e12:.2f} TB/s"


def _row(result: Result) -> list[str]:
    if result.fault:
        return [result.case, "", "", "failed"]
    return [
        result.case,
        ", ".join(f"{name} {time:.1f}" for name, time in result.microseconds.items() if name != OURS),
        f"{result.microseconds[OURS]:.1f}",
        f"{'loss ' if result.lost else ''}{result.speedup:.2f}x",
        _rate(result),
        f"{result.extra_bytes / 2**20:.1f}",
        " + ".join(f"{seconds:.2f}" for seconds in result.compile_seconds),
    ]


def _describe(measured: Run) -> list[Part]:
    parts: list[Part] = [facts(measured.machine)]
    for name, results in measured.by_suite().items():
        method = record.METHODS[results[0].method]
        parts += [f"\n{name}: {results[0].dtype}, {method}", table(_HEADERS, map(_row, results), text_columns=2)]
        parts += [f"{result.case} failed: {result.fault}" for result in results if result.fault]
        parts.append(f"Geometric mean against the fastest peer: {record.score(results):.2f}x")
    return parts


def _describe_comparison(found: record.Comparison) -> list[str]:
    lines = [f"\nAgainst the baseline: {len(found.regressions)} of {found.compared} cases regressed."]
    lines += [f"  REGRESSION {label}: {why}" for label, why in found.regressions.items()]
    lines += [f"  not in the baseline: {label}" for label in found.unmatched]
    return lines + [f"  {key} changed: {change}" for key, change in found.machine_changes.items()]


def _write(measured: Run, arguments: argparse.Namespace) -> None:
    if arguments.save:
        record.save(measured, arguments.save)
    if arguments.chart:
        from warploom.cli.charts import draw_speedups

        draw_speedups(measured, arguments.chart)


def run(arguments: argparse.Namespace) -> Outcome:
    alone = next((name for name in _ALONE if name in arguments.suites), None)
    if alone and len(set(arguments.suites)) > 1:
        raise Refusal(f"{alone} has a table of its own: run it without the other suites")
    for name, module in _ALONE.items():
        if name != alone:
            _refuse_options(arguments, module.OPTIONS, f"applies only to `warploom bench {name}`")
    if alone:
        _refuse_options(arguments, _SUITE_OPTIONS, f"does not apply to {alone}: keep a run with `--json > FILE`")
        return _ALONE[alone].run(arguments)
    if arguments.dtype == "float32":
        raise Refusal("--dtype float32 applies only to `warploom bench collectives`")
    options.check_outputs(arguments.save, chart=arguments.chart)
    earlier = record.load(arguments.baseline) if arguments.baseline else None
    measured = _obtain(arguments)
    data, parts = measured.as_dict(), _describe(measured)
    outcome = Outcome(data, parts, failed=any(result.fault for result in measured.results))
    try:
        _write(measured, arguments)
        found = earlier and record.compare(measured, earlier, arguments.tolerance)
    except (OSError, Refusal) as error:  # the measurements are still worth showing
        return replace(outcome, refusal=error)
    if found:
        data["baseline"] = asdict(found)
        parts += _describe_comparison(found)
        outcome.failed |= bool(found.regressions)
    return outcome

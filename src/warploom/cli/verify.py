"""`warploom verify`."""

import argparse
import gc
import multiprocessing
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from warploom.bench import Refusal, one_line, progress, refusing
from warploom.cli.output import Outcome, Part, table
from warploom.pipeline import Pipeline, Plan, Protocol, Verdict, check
from warploom.pipeline.checker.describe import counted
from warploom.pipeline.checker.mutants import WHY_HARMLESS, try_mutants

Subject = Pipeline | Plan | Protocol
Finding = tuple[dict[str, Any], list[Verdict]]  # an entry of the JSON, and its verdicts
_KERNELS = "warploom.pipeline.kernel"
_MOST_WORKERS = 4  # which together stay under 1 GiB
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000  # protocols are many small objects, and few cycles
_jobs: list[Callable[[], Finding]] = []
_SHIPPED_BOUNDS = (
    "\nBounds: each cluster shape, on uneven tiles that cycle through all stages twice; each collective at 2 and 3 "
    "ranks, over consecutive calls. --json lists them all."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="a Python file, which is RUN; every Pipeline, Plan and Protocol among its globals is checked "
        "(default: all that warploom ships)",
    )
    parser.add_argument("--mutants", action="store_true", help="also plant bugs, and list those that show no fault")


def _run_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise Refusal(f"{path} is not a file")
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)  # as for `python FILE`
    try:
        return runpy.run_path(str(path), run_name="__verify__")  # so that a launch under `__main__` is left out
    except (Exception, SystemExit) as error:  # a user's file can fail in any way
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise Refusal(f"{path} failed to load{where}: {type(error).__name__}: {one_line(error)}") from error
    finally:
        sys.path.remove(folder)


def _subjects(path: Path) -> list[Subject]:
    found: dict[int, Subject] = {}
    for value in _run_file(path).values():
        items = value if isinstance(value, list | tuple) else [value]
        # A Kernel stands for its plan. Importing that class to ask would load torch.
        items = [vars(item).get("_plan") if type(item).__module__ == _KERNELS else item for item in items]
        found |= {id(item): item for item in items if isinstance(item, Subject)}
    if not found:
        raise Refusal(f"{path} has no Pipeline, Plan or Protocol among its globals")
    planned = {id(item.pipeline) for item in found.values() if isinstance(item, Plan)}
    return [item for key, item in found.items() if key not in planned]


def _entry(name: str, verdicts: list[Verdict], actions: int) -> dict[str, Any]:
    return {"name": name, "ok": all(verdicts), "actions": actions, "protocols": [each.as_dict() for each in verdicts]}


def _tally(caught: dict[Any, bool], why_harmless: Callable[[Any], str]) -> dict[str, Any]:
    survivors = [{"mutant": str(each), "why": why_harmless(each)} for each in caught if not caught[each]]
    return {"made": len(caught), "caught": sum(caught.values()), "survivors": survivors}


def _examine(subject: Subject, mutants: bool) -> Finding:
    """Keeps no protocol, since all of them together would fill the memory."""
    name = subject.pipeline.name if isinstance(subject, Plan) else subject.name
    progress(f"Checking {name} ...")
    with refusing(ValueError, prefix=f"{name}: "):
        planned = subject.plan() if isinstance(subject, Pipeline) else subject
        protocols = planned.protocols() if isinstance(planned, Plan) else [planned]
        verdicts = [check(protocol) for protocol in protocols]
    entry = _entry(name, verdicts, sum(len(role.actions) for protocol in protocols for role in protocol.roles))
    if mutants and entry["ok"]:
        entry["mutants"] = _tally(try_mutants(protocols), lambda mutant: WHY_HARMLESS[mutant.kind])
    return entry, verdicts


def _examine_collective(collective: Any, mutants: bool) -> Finding:
    progress(f"Checking {collective.name} ...")
    verdicts, actions = zip(*collective.check(), strict=True)
    entry = _entry(collective.name, list(verdicts), sum(actions))
    if mutants and entry["ok"]:
        entry["mutants"] = _tally(collective.try_mutants(), lambda _: "No scenario of this collective needs it:")
    return entry, list(verdicts)


def _adopt(jobs: list[Callable[[], Finding]]) -> None:
    """In a forked worker, which inherits the jobs, so that no pipeline has to be pickled."""
    _jobs.extend(jobs)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C is the parent's to report
    gc.freeze()  # or every full collection walks all of torch's objects
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)


def _do(index: int) -> Finding:
    return _jobs[index]()


def _examine_shipped(mutants: bool) -> list[Finding]:
    from warploom import catalog

    jobs: list[Callable[[], Finding]] = [partial(_examine, pipeline, mutants) for pipeline in catalog.pipelines()]
    jobs += [partial(_examine_collective, collective, mutants) for collective in catalog.collectives()]
    workers = min(_MOST_WORKERS, len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (jobs,)) as pool:
        return list(pool.map(_do, range(len(jobs))))


def _row(entry: dict[str, Any]) -> list[str]:
    faults = dict.fromkeys(verdict["fault"] for verdict in entry["protocols"] if not verdict["ok"])
    row = [entry["name"], ", ".join(faults) or "ok", str(len(entry["protocols"])), f"{entry['actions']:,}"]
    return row + (["{caught} of {made}".format(**entry["mutants"])] if "mutants" in entry else [])


def _describe_mutants(entries: list[dict[str, Any]]) -> list[str]:
    tried = [entry["mutants"] for entry in entries if "mutants" in entry]
    made, caught = (sum(each[key] for each in tried) for key in ("made", "caught"))
    by_reason: dict[str, dict[str, None]] = {}
    for survivor in (survivor for each in tried for survivor in each["survivors"]):
        by_reason.setdefault(survivor["why"], {})[survivor["mutant"]] = None
    rest = " The rest are harmless within these bounds:" * (caught < made)
    lines = [f"\nCaught {caught:,} of {counted(made, 'mutant')}.{rest}"]
    for why, names in by_reason.items():
        lines += [f"  {why}", *(f"    {name}" for name in names)]
    return lines


def run(arguments: argparse.Namespace) -> Outcome:
    if arguments.file:
        results = [_examine(subject, arguments.mutants) for subject in _subjects(arguments.file)]
    else:
        results = _examine_shipped(arguments.mutants)
    entries, verdicts = [entry for entry, _ in results], [verdict for _, each in results for verdict in each]
    faults = sum(not verdict for verdict in verdicts)

    headers = ["checked", "result", "protocols", "actions"] + ["mutants caught"] * arguments.mutants
    parts: list[Part] = [table(headers, map(_row, entries), text_columns=2)]
    for _, each in results:  # one bug shows in many scenarios, so the one with the shortest trace stands for them
        if failed := [verdict for verdict in each if not verdict]:
            parts.append(f"\n{min(failed, key=lambda verdict: len(verdict.trace))}")
        elif arguments.file:
            parts += [f"\nBounds of {each[0].name}:", *(f"  {verdict.bounds}" for verdict in each)]
    if any("mutants" in entry for entry in entries):
        parts += _describe_mutants(entries)
    if not arguments.file:
        parts.append(_SHIPPED_BOUNDS)
    checked = counted(len(verdicts), "protocol")
    parts.append(f"\nFaults in {faults} of {checked}." if faults else f"\nNo fault in any interleaving of {checked}.")
    return Outcome({"ok": not faults, "checked": entries}, parts, failed=bool(faults))

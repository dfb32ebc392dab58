"""`warploom probe`."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import jinja2

from warploom.bench import progress
from warploom.cli import options
from warploom.cli.output import Outcome, Part, facts, table
from warploom.probe import NAMES
from warploom.probe.finding import RULE, Finding, Survey, figure
from warploom.runtime.files import write_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = f"any of {', '.join(NAMES)} (default: all)"
    parser.add_argument("probes", nargs="*", type=options.one_of(NAMES), metavar="PROBE", help=names)
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a report with charts, as one page")


def _describe(finding: Finding) -> Iterator[Part]:
    yield f"\n{finding.name}: {finding.claim}\nMethod: {finding.method}"
    if finding.not_run:
        yield f"Not run: {finding.not_run}"
        return
    for name, unit, readings, not_run in finding.measurements:
        rows = [(label, f"{figure(reading.median)} {unit}", reading.spread) for label, reading in readings.items()]
        yield from ("", f"{name}: not run: {not_run}" if not_run else table((name, "median", "spread"), rows))
    checks = [(c.quantity, c.needs, c.found, c.reading.spread if c.reading else "", c.verdict) for c in finding.checks]
    yield from ("", table(("Check", "needs", "found", "spread", "verdict"), checks), f"Verdict: {finding.verdict}")


def report(found: Survey) -> Outcome:
    summary = [(finding.name, finding.verdict, finding.claim) for finding in found.findings]
    parts = [
        facts(found.machine),
        *(part for finding in found.findings for part in _describe(finding)),
        f"\n{RULE}\n",
        table(("probe", "verdict", "claim"), summary, text_columns=3),
    ]
    return Outcome(found.as_dict(), parts, failed=any(finding.not_run for finding in found.findings))


def page(found: Survey) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("warploom", "probe"), autoescape=True)
    return templates.get_template("page.html").render(
        survey=found, machine=facts(found.machine), rule=RULE, figure=figure
    )


def run(arguments: argparse.Namespace) -> Outcome:
    options.check_outputs(arguments.html)

    from warploom.probe.runner import survey

    found = survey(arguments.probes or NAMES)
    outcome = report(found)
    if arguments.html:
        try:
            write_file(arguments.html, page(found))
        except OSError as error:  # the measurements are still worth showing
            progress(f"warploom probe: {error.strerror}")
            outcome.failed = True
    return outcome

"""`warploom doctor`."""

import argparse

from warploom.cli.checkup import FAULT, WARNING, examine
from warploom.cli.output import Outcome, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--require-gpu", action="store_true", help="count the lack of a Hopper GPU as a fault")


def run(arguments: argparse.Namespace) -> Outcome:
    findings = examine(no_gpu=FAULT if arguments.require_gpu else WARNING)
    faults = [name for name, finding in findings.items() if finding.status == FAULT]
    rows = [(name, finding.status, finding.detail) for name, finding in findings.items()]
    mends = [f"To mend {name}: {finding.mend}" for name, finding in findings.items() if finding.mend]
    return Outcome(
        {"ok": not faults, "checks": {name: finding._asdict() for name, finding in findings.items()}},
        [
            table(("check", "status", "found"), rows, text_columns=3),
            "",
            *mends,
            f"Faults: {', '.join(faults) or 'none'}.",
        ],
        failed=bool(faults),
    )

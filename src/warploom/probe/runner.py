"""Runs the chosen probes: all their compiling first, so that it disturbs no clock, and then one at a time."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module

from warploom.bench import Refusal, progress
from warploom.bench.machine import current_target, describe_machine, why_no_kernels
from warploom.bench.precompile import precompile
from warploom.probe.finding import Finding, Probe, Survey
from warploom.probe.worker import Worker
from warploom.runtime.compiler import Kernel

SECONDS_EACH = 60


def load(name: str) -> Probe:
    return import_module(f"warploom.probe.claims.{name}").PROBE


def _compile(probes: Mapping[str, Probe]) -> None:
    """Errors are passed over here: a probe meets its own again, and reports it."""
    kernels: list[Kernel] = []
    for probe in probes.values():
        with contextlib.suppress(Exception):
            kernels += probe.kernels(current_target())
    precompile(kernels, current_target(), Exception)


def examine(probes: Mapping[str, Probe]) -> Iterator[Finding]:
    worker: Worker | None = None
    try:
        for index, (name, probe) in enumerate(probes.items(), 1):
            progress(f"[{index}/{len(probes)}] {name}")
            finding, start, worker = Finding(name, probe.claim, probe.method), time.perf_counter(), worker or Worker()
            try:
                finding.measurements = worker.run(probe.measure, SECONDS_EACH)
                finding.checks = probe.judge({each.name: each.readings for each in finding.measurements})
            except Refusal as error:
                finding.not_run = str(error)
                worker.close()
                worker = None
            finding.seconds = time.perf_counter() - start
            yield finding
    finally:
        if worker:
            worker.close()


def survey(names: Sequence[str]) -> Survey:
    if reason := why_no_kernels():
        raise Refusal(f"the probes need a Hopper GPU, such as an H100 or H200, but {reason}")
    machine, probes = describe_machine(), {name: load(name) for name in names}
    _compile(probes)
    return Survey(machine, list(examine(probes)))

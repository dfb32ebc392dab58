"""Runs the chosen probes: all their compiling first, so that it disturbs no clock, and then one at a time.

They run in a second process, since a CUDA fault spoils a process for good, and a kernel that hangs ends only with it.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import import_module

from warploom.bench import Refusal, one_line, progress
from warploom.bench.machine import current_target, describe_machine, why_no_kernels
from warploom.bench.precompile import precompile
from warploom.probe.finding import Finding, Probe, Survey
from warploom.runtime.compiler import Kernel

SECONDS_EACH = 60
_STDOUT, _STDERR = 1, 2


def load(name: str) -> Probe:
    return import_module(f"warploom.probe.claims.{name}").PROBE


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


def _detach() -> int:
    os.setsid()  # so that whatever it starts ends with it, and Ctrl-C reaches only the command
    os.dup2(_STDERR, _STDOUT)  # stdout is the report's
    threading.Thread(target=_end_with_parent, daemon=True).start()
    return os.getpid()


@contextlib.contextmanager
def _worker() -> Iterator[ProcessPoolExecutor]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        group = pool.submit(_detach).result()
        try:
            yield pool
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)


def examine(probes: Mapping[str, Probe]) -> Iterator[Finding]:
    reasons = {TimeoutError: f"it did not finish in {SECONDS_EACH:g} s", BrokenProcessPool: "its process died"}
    with contextlib.ExitStack() as stack:
        worker = None
        for index, (name, probe) in enumerate(probes.items(), 1):
            progress(f"[{index}/{len(probes)}] {name}")
            finding, start = Finding(name, probe.claim, probe.method), time.perf_counter()
            worker = worker or stack.enter_context(_worker())
            try:
                finding.measurements = worker.submit(probe.measure).result(SECONDS_EACH)
            except Exception as error:  # a probe can fail in any way
                finding.not_run, worker = reasons.get(type(error)) or one_line(error), None
                stack.close()
            else:
                finding.checks = probe.judge({each.name: each.readings for each in finding.measurements})
            finding.seconds = time.perf_counter() - start
            yield finding


def survey(names: Sequence[str]) -> Survey:
    if reason := why_no_kernels():
        raise Refusal(f"the probes need a Hopper GPU, such as an H100 or H200, but {reason}")
    machine, probes = describe_machine(), {name: load(name) for name in names}
    kernels: list[Kernel] = []
    for probe in probes.values():
        with contextlib.suppress(Exception):  # a probe meets its own error again, and reports it
            kernels += probe.kernels(current_target())
    precompile(kernels, current_target(), Exception)
    return Survey(machine, list(examine(probes)))

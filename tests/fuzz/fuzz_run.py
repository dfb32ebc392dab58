"""Draws calls of every operator from a seed, runs them in guarded memory and holds each element to an fp64 oracle."""

import argparse
import itertools
import multiprocessing
import os
import queue
import sys
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import fuzz_paths  # noqa: F401

# isort: split
import torch
from fuzz_attention import PREPARATIONS, append_kv, attention, decode, paged_attention, rope
from fuzz_case import Case, calls_of
from fuzz_convolution import conv2d, sparse_conv3d
from fuzz_experts import grouped_linear, moe, route
from fuzz_linear import linear, norm
from fuzz_lstm import lstm
from fuzz_sampling import sample
from weights_oracle import FORMS

from warploom.runtime import driver
from warploom.runtime.compiler import fingerprint

# Recipes take these in turn, so the first few meet every operator. The repeats give weight.
KINDS = (
    linear, norm, attention, paged_attention, append_kv, rope, route, grouped_linear, moe, conv2d,
    partial(conv2d, eight_bits=True), sparse_conv3d, lstm, *(partial(linear, form=form) for form in FORMS),
    sample, *(partial(decode, prepare=prepare) for prepare in PREPARATIONS),
    linear, attention, paged_attention, linear, conv2d, linear, attention, partial(linear, form="variant"),
)  # fmt: skip
GRACE = 5  # seconds that a case may run on after the time is up


@dataclass
class Tally:
    calls: Counter = field(default_factory=Counter)
    counts: Counter = field(default_factory=Counter)  # of cases, elements and unjudged elements
    kernels: set = field(default_factory=set)
    failures: list = field(default_factory=list)

    def add(self, other):
        self.calls += other.calls
        self.counts += other.counts
        self.kernels |= other.kernels
        self.failures += other.failures
        return self


def family(kind):
    return getattr(kind, "func", kind).__name__


def recipes_of(families, most):
    """The first of these families, or of all. Each keeps its number, so that `--only` needs no other option."""
    numbers = (n for n in itertools.count() if not families or family(KINDS[n % len(KINDS)]) in families)
    return list(itertools.islice(numbers, most))


def run_case(run, recipe, index, device):
    kernels, fetch = set(), driver.fetch
    case = Case(run, recipe, index, device, kernels if device == "cpu" else None)
    try:
        with (
            torch.no_grad(),
            mock.patch.object(driver, "fetch", lambda kernel, arch: kernels.add(kernel) or fetch(kernel, arch)),
        ):
            KINDS[recipe % len(KINDS)](case)
            problems = case.verdict()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        where = " > ".join(f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in frames)
        problems = [f"{type(error).__name__}: {str(error)[:300]} ({where})"]
    counts = Counter(cases=1, elements=case.elements, unjudged=case.unjudged)
    failures = [(case.seed, f"{' and '.join(case.made)}: {'; '.join(problems)}", case.describe())] * bool(problems)
    return Tally(Counter(case.made), counts, set(map(fingerprint, kernels)), failures)


def _work(options, recipes, cases, taken, current, tallies, deadline):
    torch.set_num_threads(1)
    while True:
        torch.cuda.empty_cache()  # the processes share one card's memory
        with taken.get_lock():
            turn, taken.value = taken.value, taken.value + 1
        for index in range(cases):
            if turn >= len(recipes) or time.monotonic() > deadline:
                return
            current[:] = recipes[turn], index
            tallies.put(tally := run_case(options.seed, recipes[turn], index, options.device))
            if tally.failures and options.device == "cuda":
                try:
                    torch.cuda.synchronize()
                except RuntimeError:  # a kernel's fault ends the process's use of the GPU
                    sys.exit(1)


def spread(options):
    """Each recipe runs in one process, which alone loads its kernels. One that dies is replaced."""
    recipes = recipes_of(options.kind, options.recipes)
    cases = -(-options.calls // sum(calls_of(options.seed, recipe) for recipe in recipes))
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + options.seconds
    taken, tallies, total = context.Value("i"), context.Queue(), Tally()

    def start():
        current = context.Array("i", 2, lock=False)
        arguments = options, recipes, cases, taken, current, tallies, deadline
        worker = context.Process(target=_work, args=arguments, daemon=True)
        worker.start()
        return worker, current

    workers = dict(start() for _ in range(options.processes))
    while workers or not tallies.empty():
        try:
            total.add(tallies.get(timeout=0.2))
            continue
        except queue.Empty:
            late = time.monotonic() > deadline + GRACE
        for worker in [worker for worker in workers if late or not worker.is_alive()]:
            recipe, index = workers.pop(worker)
            if worker.exitcode != 0:
                fate = "was still running" if worker.is_alive() else f"ended with status {worker.exitcode}"
                total.add(
                    Tally(
                        failures=[(f"{options.seed}.{recipe}.{index}", f"its process {fate}", "")],
                    )
                )
                worker.kill()
                workers.update([] if late else [start()])
    return total


def report(tally, seconds, shown):
    """The first failure of each recipe, of which `shown` come with their calls."""
    firsts = {}
    for failure in tally.failures:
        firsts.setdefault(failure[0].rpartition(".")[0], []).append(failure)
    for rank, ((seed, problem, call), *others) in enumerate(firsts.values()):
        print(f"FAILED {seed}{f' and {len(others)} more' * bool(others)}, {problem}" + f"\n    {call}" * (rank < shown))
    print(", ".join(f"{operator.replace(', ', ' ')} {count:,}" for operator, count in sorted(tally.calls.items())))
    counts = tally.counts
    print(
        f"{tally.calls.total():,} calls in {counts['cases']:,} cases on {len(tally.kernels)} kernels "
        f"in {seconds:.0f} s: {counts['elements']:,} elements, {counts['unjudged']:,} of them unspecified; "
        f"{len(tally.failures)} failures"
    )


def _seed(text):
    run, recipe, index = map(int, text.split("."))
    return run, recipe, index


def main():
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000, help="the least to make (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--recipes", type=int, default=7 * len(KINDS), help="sets of options, each of about 2 kernels")
    parser.add_argument(
        "--kind", action="append", choices=sorted(set(map(family, KINDS))), help="draw only this; may be repeated"
    )
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after this long")
    parser.add_argument("--processes", type=int, default=min(16, len(os.sched_getaffinity(0))))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="the CPU runs the references")
    parser.add_argument("--shown", type=int, default=5, help="how many failures to print with their calls")
    parser.add_argument("--only", type=_seed, metavar="RUN.RECIPE.CASE", help="rerun one failure's seed")
    options, start = parser.parse_args(), time.monotonic()
    if min(options.calls, options.recipes, options.processes) < 1:
        parser.error("--calls, --recipes and --processes must be at least 1")
    if options.device == "cuda" and not torch.version.cuda:  # asking the driver would spoil it for the workers
        parser.error("this build of PyTorch has no CUDA; --device cpu runs the references")
    tally = run_case(*options.only, options.device) if options.only else spread(options)
    report(tally, time.monotonic() - start, options.shown)
    short = not options.only and tally.calls.total() < options.calls
    if short:
        print(f"stopped short of {options.calls:,} calls")
    return 1 if tally.failures or short else 0


if __name__ == "__main__":
    sys.exit(main())

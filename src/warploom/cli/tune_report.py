"""What `warploom tune` prints."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from warploom.bench.autotune import Sweep
from warploom.cli.output import Outcome, Part, facts, table
from warploom.gemm.tiles import Tiling
from warploom.gemm.tuning import active
from warploom.gemm.tuning.entry import Choice
from warploom.runtime.target import Target

_HEADERS = ("problem", "cost model's choice", "best", "predicted, us", "measured, us", "best, us", "loss", "saved")


def _finalist(sweep: Sweep, tiling: Tiling) -> dict[str, Any]:
    predicted = sweep.candidates[tiling].predicted
    return {"tiling": Choice.of(tiling)._asdict(), "predicted": predicted, "microseconds": sweep.final(tiling)}


def _result(sweep: Sweep, written: bool) -> dict[str, Any]:
    result: dict[str, Any] = {"problem": sweep.key._asdict(), "fault": sweep.fault}
    if not sweep.fault:
        result |= {"untuned": _finalist(sweep, sweep.untuned), "best": _finalist(sweep, sweep.best)}
        result |= {"loss": sweep.loss, "noise": sweep.noise, "saved": written and bool(sweep.winner)}
    candidates = [{"tiling": Choice.of(t)._asdict(), **asdict(candidate)} for t, candidate in sweep.candidates.items()]
    return result | {"candidates": candidates}


def _row(sweep: Sweep, written: bool) -> list[str]:
    if sweep.fault:
        return [str(sweep.key), "failed"]
    times = sweep.candidates[sweep.untuned].predicted, sweep.final(sweep.untuned), sweep.final(sweep.best)
    return [
        str(sweep.key),
        str(Choice.of(sweep.untuned)),
        "the same" if sweep.best == sweep.untuned else str(Choice.of(sweep.best)),
        *(f"{time:.1f}" for time in times),
        f"{sweep.loss:.1%}",
        "yes" if written and sweep.winner else "no",
    ]


def _prediction_errors(sweeps: Sequence[Sweep]) -> list[float]:
    """The cost model predicts the GEMM alone, so a call that first normalises or packs x is left out."""
    alone = [sweep for sweep in sweeps if sweep.untuned.variant.a.fused_norm or not sweep.problem.copies_x]
    return [abs(sweep.candidates[sweep.untuned].predicted / sweep.final(sweep.untuned) - 1) for sweep in alone]


def _faults(sweep: Sweep) -> list[str]:
    lines = [f"{sweep.key} failed: {sweep.fault}"] if sweep.fault else []
    return lines + [f"{sweep.key}, {Choice.of(t)}: {c.fault}" for t, c in sweep.candidates.items() if c.fault]


def report(sweeps: Sequence[Sweep], host: dict[str, str], target: Target, path: Path, unsaved: str | None) -> Outcome:
    """`unsaved` is why the file could not be written."""
    done = [sweep for sweep in sweeps if not sweep.fault]
    losses, errors = [sweep.loss for sweep in done], _prediction_errors(done)
    saved = 0 if unsaved else sum(bool(sweep.winner) for sweep in done)
    data = {
        "machine": host,
        "file": str(path),
        "file_fault": unsaved,
        "saved": saved,
        "mean_loss": statistics.fmean(losses) if losses else None,
        "mean_prediction_error": statistics.fmean(errors) if errors else None,
        "results": [_result(sweep, not unsaved) for sweep in sweeps],
    }
    faults = [line for sweep in sweeps for line in _faults(sweep)]
    rows = (_row(sweep, not unsaved) for sweep in sweeps)
    parts: list[Part] = [facts(host), "", table(_HEADERS, rows, text_columns=3), "", *faults]
    if losses:
        parts.append(f"Mean loss of the cost model's choice against the best: {data['mean_loss']:.1%}")
    if errors:
        counted = f"{len(errors)} of {len(sweeps)} problems run as one kernel"
        parts.append(f"Mean absolute error of its predictions: {data['mean_prediction_error']:.1%} ({counted})")
    if unsaved:
        parts.append(f"Nothing was saved in {path}: {unsaved}")
    elif not saved:
        parts.append("No tiling beat the cost model's by more than noise, so none was saved.")
    else:
        parts.append(f"Saved {saved} of {len(sweeps)} in {path}")
        if path != active.path_for(target):
            parts.append(f"To use them, run with WARPLOOM_TUNING={path}")
    return Outcome(data, parts, failed=bool(faults or unsaved))

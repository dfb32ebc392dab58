"""The table that plans use: the file that the settings name, read once."""

import threading
import warnings
from pathlib import Path

from warploom.gemm.problem import Problem
from warploom.gemm.tiles import Tiling, Variant
from warploom.gemm.tuning import file
from warploom.gemm.tuning.entry import Key
from warploom.runtime.settings import settings
from warploom.runtime.target import Target

_tables: dict[tuple[Path, Target], file.Table] = {}
_reported: set[str] = set()
_lock = threading.Lock()


def _forget() -> None:
    with _lock:
        _tables.clear()


settings.on_retune.append(_forget)


def path_for(device: Target) -> Path | None:
    if settings.tuning is not ...:
        return settings.tuning
    return settings.cache and settings.cache / file.FILE_NAME.format(card=file.card_name(device))


def read(path: Path, device: Target | None) -> file.Table:
    """The default file need not exist, but one that the user named must."""
    table = file.read(path, device)
    if table is None and settings.tuning is not ...:
        raise file.Unusable("it does not exist")
    return table or {}


def _table(device: Target) -> file.Table:
    """A compute group has none: what was quickest on the whole card says little about a part of it."""
    if device.grain or (path := path_for(device)) is None:
        return {}
    with _lock:
        if (path, device) in _tables:
            return _tables[path, device]
        try:
            _tables[path, device] = read(path, device)
            return _tables[path, device]
        except file.Unusable as error:
            _tables[path, device] = {}
            message = f"warploom ignores the tuning file {path}: {error}"
            fresh = message not in _reported
            _reported.add(message)
    if fresh:
        warnings.warn(message, stacklevel=2)
    return {}


def tuned_tiling(problem: Problem, device: Target) -> Tiling | None:
    """The entry is checked again on the problem itself, which may be harder than its key says."""
    table = _table(device)
    choice = table.get(Key.of(problem)) if table else None
    return choice.tiling(problem, device) if choice else None


def tuned_variants(problem: Problem, device: Target) -> list[Variant]:
    """Those that the table names for this problem with any number of rows."""
    key = Key.of(problem)
    named = (choice.variant(problem) for other, choice in _table(device).items() if other._replace(m=key.m) == key)
    return [variant for variant in named if variant]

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


def path_for(target: Target) -> Path | None:
    if settings.tuning is not ...:
        return settings.tuning
    return settings.cache and settings.cache / file.FILE_NAME.format(card=file.card_name(target))


def read(path: Path, target: Target | None) -> file.Table:
    """The default file need not exist, but one that the user named must."""
    table = file.read(path, target)
    if table is None and settings.tuning is not ...:
        raise file.Unusable("it does not exist")
    return table or {}


def _table(target: Target) -> file.Table:
    """A green context has none: what was quickest on the whole GPU says little about a part of it."""
    if target.grain or (path := path_for(target)) is None:
        return {}
    with _lock:
        if (path, target) in _tables:
            return _tables[path, target]
        try:
            _tables[path, target] = read(path, target)
            return _tables[path, target]
        except file.Unusable as error:
            _tables[path, target] = {}
            message = f"warploom ignores the tuning file {path}: {error}"
            fresh = message not in _reported
            _reported.add(message)
    if fresh:
        warnings.warn(message, stacklevel=2)
    return {}


def tuned_tiling(problem: Problem, target: Target) -> Tiling | None:
    """The entry is checked again on the problem itself, which may be harder than its key says."""
    table = _table(target) if problem.b.tunable else {}
    choice = table.get(Key.of(problem)) if table else None
    return choice.tiling(problem, target) if choice else None


def tuned_variants(problem: Problem, target: Target) -> list[Variant]:
    """Those that the table names for this problem with any number of rows."""
    key, table = Key.of(problem), _table(target) if problem.b.tunable else {}
    named = (choice.variant(problem) for other, choice in table.items() if other._replace(m=key.m) == key)
    return [variant for variant in named if variant]

"""The table that plans use: the file that the settings name, read once."""

import warnings
from functools import cache
from pathlib import Path

from warploom.gemm.problem import Problem
from warploom.gemm.tiles import Tiling, Variant
from warploom.gemm.tuning import file
from warploom.gemm.tuning.entry import Key
from warploom.runtime.settings import settings
from warploom.runtime.target import Target

_reported: set[str] = set()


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


@cache
def _read_once(path: Path, target: Target) -> file.Table:
    try:
        return read(path, target)
    except file.Unusable as error:
        if (message := f"warploom ignores the tuning file {path}: {error}") not in _reported:
            _reported.add(message)
            warnings.warn(message, stacklevel=2)
        return {}


settings.on_retune.append(_read_once.cache_clear)


def _table(problem: Problem, target: Target) -> file.Table:
    """A green context has none: what was quickest on the whole GPU says little about a part of it."""
    path = path_for(target)
    return _read_once(path, target) if path and problem.b.tunable and not target.grain else {}


def tuned_tiling(problem: Problem, target: Target) -> Tiling | None:
    """The entry is checked again on the problem itself, which may be harder than its key says."""
    table = _table(problem, target)
    choice = table.get(Key.of(problem)) if table else None
    return choice.tiling(problem, target) if choice else None


def tuned_variants(problem: Problem, target: Target) -> list[Variant]:
    """Those that the table names for this problem with any number of rows."""
    key, table = Key.of(problem), _table(problem, target)
    named = (choice.variant(problem) for other, choice in table.items() if other._replace(m=key.m) == key)
    return [variant for variant in named if variant]

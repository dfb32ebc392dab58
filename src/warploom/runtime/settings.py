"""Process-wide settings: `wl.configure` and the environment variables behind it."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from types import EllipsisType

OPERATORS = (
    *("linear", "norm", "attention", "paged_attention", "append_kv", "rope", "route", "grouped_linear", "moe"),
    *("conv2d", "voxel_map", "sparse_conv3d", "lstm", "gated_delta_net"),
)
ON_MISS = ("compile", "raise")


def _checked_on_miss(value: str, source: str) -> str:
    if value not in ON_MISS:
        raise ValueError(f"{source} must be 'compile' or 'raise', not {value!r}")
    return value


def _checked_operators(names: str | Iterable[str], source: str) -> frozenset[str]:
    if isinstance(names, str):
        names = names.replace(",", " ").split()
    if not isinstance(names, Iterable):
        raise TypeError(f"{source} must list operator names, not be {names!r}")
    chosen = tuple(names)
    for name in chosen:
        if name not in OPERATORS:
            raise ValueError(f"{source} names {name!r}, but the operators are {', '.join(OPERATORS)}")
    return frozenset(chosen)


def _checked_path(path: object, name: str) -> Path | None:
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike) or path == "":
        raise TypeError(f"{name} must be a path, or None to use no {name} on disk, not {path!r}")
    return Path(os.path.abspath(os.path.expanduser(path)))


def _default_folder() -> Path:
    """Never relative to the working folder. A user with no home gets one under /, and so a warning that it is shut."""
    bases = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache"), "/.cache"
    return Path(next(filter(os.path.isabs, bases)), "warploom")


class Settings:
    cache: Path | None
    on_miss: str
    disable: frozenset[str]
    tuning: Path | EllipsisType | None  # ... is the GPU's own file in the cache

    def __init__(self) -> None:
        self.on_retune: list[Callable[[], None]] = []  # called in turn when another tuning table may apply

    def read_environment(self) -> None:
        on_miss = os.environ.get("WARPLOOM_ON_MISS", "").strip().lower() or "compile"
        self.on_miss = _checked_on_miss(on_miss, "WARPLOOM_ON_MISS")
        self.disable = _checked_operators(os.environ.get("WARPLOOM_DISABLE", "").lower(), "WARPLOOM_DISABLE")
        self.cache = _checked_path(os.environ.get("WARPLOOM_CACHE") or _default_folder(), "cache")
        tuning = os.environ.get("WARPLOOM_TUNING", "")
        self.tuning = (
            ... if not tuning else None if tuning.strip().lower() == "off" else _checked_path(tuning, "tuning")
        )

    @property
    def strict(self) -> bool:
        return os.environ.get("WARPLOOM_STRICT", "").strip().lower() not in ("", "0", "false", "no", "off")


settings = Settings()
settings.read_environment()


def configure(
    *,
    cache: str | os.PathLike[str] | EllipsisType | None = ...,
    on_miss: str | EllipsisType = ...,
    disable: Iterable[str] | EllipsisType = ...,
    tuning: str | os.PathLike[str] | EllipsisType | None = ...,
) -> None:
    """Change the settings that are given and keep the others. With no argument, return to the defaults.

    cache: the folder of compiled kernels, or None for memory only (WARPLOOM_CACHE; default ~/.cache/warploom).
    on_miss: "compile" a kernel that the cache lacks, or "raise" (WARPLOOM_ON_MISS; default "compile").
    disable: operators that run their PyTorch reference in place of a kernel (WARPLOOM_DISABLE; default none).
    tuning: a file from `warploom tune`, which is read anew, or None to use none (WARPLOOM_TUNING, where "off" is
        None; default: the GPU's file in the cache, if there is one).
    """
    if reset := cache is ... and on_miss is ... and disable is ... and tuning is ...:
        settings.read_environment()
    settings.cache, settings.on_miss, settings.disable, settings.tuning = (
        settings.cache if cache is ... else _checked_path(cache, "cache"),
        settings.on_miss if on_miss is ... else _checked_on_miss(on_miss, "on_miss"),
        settings.disable if disable is ... else _checked_operators(disable, "disable"),
        settings.tuning if tuning is ... else _checked_path(tuning, "tuning"),
    )
    if reset or cache is not ... or tuning is not ...:
        for forget in settings.on_retune:
            forget()

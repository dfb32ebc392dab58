"""The oldest supported releases. They are checked on first use, since a bound in the wheel could replace torch."""

from importlib import import_module

from packaging.version import Version

OLDEST = {"torch": (2, 11), "transformers": (5, 0)}
OLDEST_NVRTC = (12, 6)


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def require(package: str) -> None:
    found = import_module(package).__version__
    if Version(found).release < OLDEST[package]:
        raise ImportError(
            f"warploom needs {package} {dotted(OLDEST[package])} or newer, but {found} is installed: "
            f"run `pip install --upgrade {package}`"
        )

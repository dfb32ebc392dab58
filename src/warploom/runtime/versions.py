"""The oldest supported releases. They are checked on first use, since a bound in the wheel could replace torch."""

from importlib import import_module

from packaging.version import Version

OLDEST = {"torch": (2, 11), "transformers": (5, 0)}
OLDEST_NVRTC = (12, 6)
# The first drivers whose graphs can hold a PDL launch, and that have cuGreenCtxStreamCreate, by CUDA version.
PDL_DRIVER, GREEN_CONTEXT_DRIVER = (12, 3), (12, 5)


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def cuda_version(number: int) -> tuple[int, int]:
    """From the driver's spelling, in which 12.5 is 12050."""
    return number // 1000, number % 1000 // 10


def require(package: str) -> None:
    found = import_module(package).__version__
    if Version(found).release < OLDEST[package]:
        raise ImportError(
            f"warploom needs {package} {dotted(OLDEST[package])} or newer, but {found} is installed: "
            f"run `pip install --upgrade {package}`"
        )

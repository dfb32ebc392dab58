"""CUDA source to a cubin, through NVRTC. Needs no GPU, driver or toolkit."""

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from warploom.runtime.arch import SM90, Arch
from warploom.runtime.versions import OLDEST_NVRTC, dotted

PACKAGE = Path(__file__).parents[1]
OPTIONS = ("-std=c++20", "-default-device", "--ptxas-options=-v")
# From this release NVRTC keeps a disk cache of its own wherever a driver is present, and a hit has no ptxas report.
_SELF_CACHING = (12, 9)
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_MEND = "install a CUDA build of torch, or warploom's `cu12` or `cu13` extra"


class CompilerError(RuntimeError):
    """NVRTC is missing, too old, or refused a kernel."""


class Kernel(NamedTuple):
    name: str  # of the `extern "C"` entry point
    source: str  # may include the package's headers by their path within it


class Compiled(NamedTuple):
    cubin: bytes
    log: str

    @property
    def defects(self) -> list[str]:
        """Lines of ptxas's report that mean a kernel will run, but slowly."""
        pattern = r"C75\d\d|\b[1-9]\d* bytes (stack frame|spill)"
        return [line.strip() for line in self.log.splitlines() if re.search(pattern, line)]


@cache
def _nvrtc() -> tuple[Any, tuple[int, int]]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise CompilerError(f"NVRTC cannot be loaded ({cause}): {_MEND}") from error
    if (major, minor) < OLDEST_NVRTC:
        raise CompilerError(f"NVRTC {major}.{minor} is older than {dotted(OLDEST_NVRTC)}: {_MEND}")
    return nvrtc, (major, minor)


def nvrtc_version() -> tuple[int, int]:
    return _nvrtc()[1]


def options(arch: Arch) -> list[str]:
    return [f"-arch={arch.name}", *OPTIONS, *["--no-cache"] * (nvrtc_version() >= _SELF_CACHING)]


@cache
def _header(name: str) -> str:
    return (PACKAGE / name).read_text(encoding="utf-8")


def _headers(source: str, found: dict[str, str]) -> dict[str, str]:
    for name in _INCLUDE.findall(source):
        if name not in found:
            found[name] = _header(name)
            _headers(found[name], found)
    return found


def fingerprint(kernel: Kernel, arch: Arch = SM90) -> str:
    """Covers all that decides the binary, and nothing about where or when the package was installed."""
    parts = (kernel, sorted(_headers(kernel.source, {}).items()), options(arch), nvrtc_version())
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def compile_kernel(kernel: Kernel, arch: Arch = SM90) -> Compiled:
    nvrtc, _ = _nvrtc()
    headers = _headers(kernel.source, {})
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    _, program = nvrtc.nvrtcCreateProgram(
        kernel.source.encode(), f"{kernel.name}.cu".encode(), len(names), texts, names
    )
    try:
        flags = [option.encode() for option in options(arch)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.decode(errors="replace").rstrip("\0")
        if status:
            raise CompilerError(f"NVRTC could not compile {kernel.name} ({status.name}):\n{report}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return Compiled(bytes(cubin), report)
    finally:
        nvrtc.nvrtcDestroyProgram(program)

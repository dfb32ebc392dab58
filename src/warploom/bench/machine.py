"""What a measurement ran on."""

import platform

import torch

import warploom
from warploom.bench import Refusal, refusing
from warploom.runtime.compiler import CompilerError, nvrtc_version
from warploom.runtime.target import CARDS, H100, Target, checked_device, describe, unsupported
from warploom.runtime.versions import dotted


def why_no_kernels() -> str | None:
    """Why warploom's kernels cannot run on the current GPU, or None if they can."""
    return unsupported(checked_device()) if torch.cuda.is_available() else "torch sees no CUDA GPU"


def current_target(work: str = "this") -> Target:
    """Refuses `work` if the current GPU cannot run the kernels."""
    if reason := why_no_kernels():
        raise Refusal(f"{work} needs a Hopper GPU, but {reason}")
    return describe(torch.cuda.current_device())


def target_named(name: str | None) -> Target:
    """By default the current GPU, or an H100 where that cannot run the kernels."""
    if name is None:
        return H100 if why_no_kernels() else current_target()
    if name.lower() not in CARDS:
        raise Refusal(f"--card is {name!r}, but must be one of {', '.join(CARDS)}")
    return CARDS[name.lower()]


@refusing(CompilerError)
def nvrtc_release() -> str:
    return dotted(nvrtc_version())


def describe_machine() -> dict[str, str]:
    facts = {"card": torch.cuda.get_device_name() if torch.cuda.is_available() else "none"}
    facts |= {"warploom": warploom.__version__, "torch": str(torch.__version__), "python": platform.python_version()}
    if not why_no_kernels():
        facts |= {"cuda": str(torch.version.cuda), "nvrtc": nvrtc_release()}
    return facts

"""Arguments that several commands share."""

import argparse
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from warploom.bench import Refusal, one_line
from warploom.formats.schemes import SCHEMES
from warploom.planner.units import parse_size
from warploom.runtime.files import check_writable

DTYPES = ("float16", "bfloat16")
_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "half": "float16", "float": "float32"}


def positive(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 2**63:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number below 2^63")
    return int(text)


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def shape(text: str) -> tuple[int, ...]:
    return tuple(positive(extent) for extent in re.split("[xX,]", text))


def one_of(choices: Iterable[str]) -> Callable[[str], str]:
    """A type that takes any case, with or without dashes: NCCL writes AllReduce and alltoall."""
    spellings = {choice.replace("_", ""): choice for choice in choices}

    def parse(text: str) -> str:
        if (spelled := re.sub("[-_]", "", text.lower())) not in spellings:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(spellings.values())}")
        return spellings[spelled]

    return parse


def check_outputs(*paths: Path | None, chart: Path | None = None) -> None:
    """Before the command does any work."""
    for path in filter(None, (*paths, chart)):
        check_writable(path)
    if not chart:
        return
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise Refusal(f"--chart needs matplotlib ({error}): run `pip install matplotlib`") from error
    if chart.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}:  # needs LaTeX
        raise Refusal(f"--chart {chart} must end in an image format's suffix, such as .png, .svg or .pdf")


def add_dtype(parser: argparse.ArgumentParser, meaning: str, choices: tuple[str, ...] = DTYPES) -> None:
    parser.add_argument("--dtype", type=lambda text: _SHORT_DTYPES.get(text, text), choices=choices, help=meaning)


def add_model(parser: argparse.ArgumentParser, default: str = "bfloat16 if the checkpoint is, else float16") -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a folder from save_pretrained")
    add_dtype(parser, f"default: {default}")


def add_quantize(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quantize", type=str.lower, choices=SCHEMES, help="quantise 16-bit weights (default: no)")


def add_engine(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "float16 if the checkpoint is, else bfloat16; float32 on a CPU")
    parser.add_argument("--revision", help="a branch, tag or commit of a Hugging Face name")
    add_quantize(parser)
    parser.add_argument("--max-context", type=positive, metavar="N", help="in tokens (default: the model's)")
    parser.add_argument("--max-batch", type=positive, default=64, metavar="N", help="default: 64")
    parser.add_argument("--kv-cache-bytes", type=size, metavar="SIZE", help="default: as in wl.Engine")
    parser.add_argument("--host-cache-bytes", type=size, default=0, metavar="SIZE", help="default: none")


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


@contextlib.contextmanager
def refusing_request(prefix: str = "") -> Iterator[None]:
    """The engine's refusal of a request, in the words of the command line."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise Refusal(prefix + re.sub(r"pass (\w+)=None", r"pass --without \1", one_line(error))) from error

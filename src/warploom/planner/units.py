"""Message sizes, times and counts, as people type and read them."""

import math
import re
from numbers import Real

LARGEST = 2**62  # stands for "no bound" at the end of a list of ranges
_TYPED = re.compile(r"(\d+\.?\d*(?:e[+-]?\d{1,2})?|\.\d+)\s*(?:([kmgt])(ib?|b)?|b|bytes?)?")
_PREFIXES = "kmgt"


def parse_size(size: float | str) -> int:
    """Bytes. `256MiB` and, as in nccl-tests, `256M` count in powers of 1024; `256MB` counts in powers of 1000."""
    if isinstance(size, str) and (match := _TYPED.fullmatch(size.strip().lower().replace("_", ""))):
        number, prefix, suffix = match.groups()
        value = float(number) * ((1000 if suffix == "b" else 1024) ** (_PREFIXES.index(prefix) + 1) if prefix else 1)
    elif isinstance(size, Real) and not isinstance(size, bool):
        value = size
    else:
        raise ValueError(f"{size!r} is not a size: write a number of bytes, such as 256MiB, 256M or 1e9")
    if not 1 <= value <= LARGEST:
        raise ValueError(f"the size must be from 1 byte to 2^62 bytes, not {size!r}")
    return round(value)


def format_size(nbytes: int) -> str:
    power = min(int(math.log2(max(nbytes, 1))) // 10, len(_PREFIXES))
    return f"{nbytes / 1024**power:.4g} {_PREFIXES[power - 1].upper() + 'i' if power else ''}B"


def duration(microseconds: float) -> str:
    if microseconds < 1e3:
        return f"{microseconds:.1f} us"
    return f"{microseconds / 1e3:.2f} ms" if microseconds < 1e6 else f"{microseconds / 1e6:,.2f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

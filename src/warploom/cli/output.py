"""What a command hands back, and how it is shown. All text is shown as it is, never read as markup."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

Part = str | Table  # of a report
_PIPED_WIDTH = 400  # a log has no edge to wrap at


@dataclass
class Outcome:
    data: dict[str, Any]  # for --json
    parts: Sequence[Part]  # for people
    failed: bool = False
    refusal: Exception | None = None  # of a later part of the request; the report is shown first

    def text(self) -> str:
        console = Console(markup=False, emoji=False, highlight=False)
        if not console.is_terminal:
            console.width = _PIPED_WIDTH
        with console.capture() as captured:  # rich would answer a closed pipe with exit code 1
            for part in self.parts:
                console.print(part, soft_wrap=isinstance(part, str))
        return captured.get()


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> Table:
    """The columns after the first `text_columns` hold figures, and align right."""
    columns = [
        Column(header, justify="left" if index < text_columns else "right", overflow="fold")
        for index, header in enumerate(headers)
    ]
    made = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        made.add_row(*row)
    return made


def facts(values: Mapping[str, object]) -> str:
    return ", ".join(f"{key} {value}" for key, value in values.items())


def method(algorithm: str, protocol: str | None) -> str:
    return f"{algorithm}/{protocol}" if protocol else algorithm

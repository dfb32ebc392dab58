"""What the commands' charts share. Importing it needs matplotlib."""

import io
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from warploom.planner.sizes import format_size
from warploom.runtime.files import write_file

# Labels come from users' files, and a `$` in one must not start a formula.
plain_text = matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"})


def drawable(text: str) -> str:
    """Without lone surrogates, which stand for the bytes of a file's name that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def label_sweep(time: Axes, rate: Axes, lowest: Axes) -> None:
    """Panels of time and bus bandwidth, which share their axis of message sizes with the lowest panel."""
    time.set(yscale="log", ylabel="time, us")
    time.set_xscale("log", base=2)
    time.yaxis.set_major_formatter("{x:,.0f}")
    time.yaxis.set_minor_formatter("")
    rate.set(ylabel="bus bandwidth, GB/s", ylim=(0, None))
    lowest.set_xlabel("size of the full buffer")
    lowest.xaxis.set_major_formatter(lambda size, _: format_size(round(size)))


def save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    for text in figure.findobj(Text):
        text.set_text(drawable(text.get_text()))
    image = io.BytesIO()  # the PDF writer hides a full disk behind an error of its own
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=130)
    write_file(path, image.getvalue())

"""A survey as one HTML page, which needs no script and no other file."""

from collections.abc import Iterable
from html import escape

from warploom.probe.finding import RULE, Check, Finding, Measurement, Reading, Survey, figure

HEADROOM = 1.08  # of a chart, past its largest value
_STYLE = """
:root { color-scheme: light dark; --faint: #8883; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h2 { font-size: 1.2rem; margin: 3rem 0 0.5rem; } h3 { font-size: 1rem; margin: 1.5rem 0 0.2rem; }
table { width: 100%; border-collapse: collapse; }
td { padding: 0.25rem 0.8rem 0.25rem 0; border-top: 1px solid var(--faint); }
.chart { table-layout: fixed; } .chart td:first-child { width: 30%; }
.figure { width: 14%; text-align: right; font-variant-numeric: tabular-nums; } .last { width: 14%; }
.note { opacity: 0.7; font-size: 0.9rem; }
svg { display: block; width: 100%; height: 20px; }
.bar { fill: #4a94c8; } .needed { fill: #2e9e5b44; } .spread { stroke: currentColor; stroke-width: 2; }
.verdict { padding: 0.1rem 0.55rem; border-radius: 1rem; font-size: 0.85rem; white-space: nowrap; color: white; }
.holds { background: #1f7a45; } .partly { background: #9a6700; } .false { background: #b8352b; }
.undecided, .not-run { background: #666; }
"""


class _Html(str):
    """Markup. Any other string is text."""


def _tag(name: str, *children: str, kind: str = "", **attributes: str) -> _Html:
    attributes |= {"class": kind} if kind else {}
    opening = "".join(f' {key}="{escape(value)}"' for key, value in attributes.items())
    inside = "".join(child if isinstance(child, _Html) else escape(child) for child in children)
    return _Html(f"<{name}{opening}>{inside}</{name}>")


def _badge(verdict: str) -> _Html:
    return _tag("span", verdict, kind=f"verdict {verdict.replace(' ', '-')}")


def _bar(reading: Reading | None, largest: float, needed: Check | None = None) -> _Html:
    """From zero to the median, with a line over the spread, in front of the range that a check needs."""
    whole, shapes = HEADROOM * largest or 1, []

    def share(value: float) -> str:
        return f"{100 * max(value, 0) / whole:.2f}%"

    if needed:
        least, most = needed.least or 0, whole if needed.most is None else needed.most
        shapes.append(_tag("rect", kind="needed", x=share(least), width=share(most - least), height="20"))
    if reading:
        shapes.append(_tag("rect", kind="bar", y="4", width=share(reading.median), height="12"))
        shapes.append(_tag("line", kind="spread", x1=share(reading.low), x2=share(reading.high), y1="10", y2="10"))
    return _tag("svg", *shapes)


def _row(label: str, bar: _Html, value: str, last: str) -> _Html:
    return _tag(
        "tr", _tag("td", label), _tag("td", bar), _tag("td", value, kind="figure"), _tag("td", last, kind="last")
    )


def _note(text: str, name: str = "p") -> _Html:
    return _tag(name, text, kind="note")


def _chart(measurement: Measurement) -> Iterable[_Html]:
    name, unit, readings, not_run = measurement
    yield _tag("h3", name)
    if not_run:
        yield _tag("p", f"Not run: {not_run}")
        return
    largest = max(reading.high for reading in readings.values())
    rows = (
        _row(label, _bar(reading, largest), f"{figure(reading.median)} {unit}", _note(reading.spread, "span"))
        for label, reading in readings.items()
    )
    yield _tag("table", *rows, kind="chart")


def _check(check: Check) -> _Html:
    reading = check.reading
    largest = max(check.least or 0, check.most or 0, reading.high if reading else 0)
    label = _tag("div", check.quantity, _note(f"needs {check.needs}", "div"))
    value = _tag("div", check.found, _note(reading.spread if reading else "", "div"))
    return _row(label, _bar(reading, largest, check), value, _badge(check.verdict))


def _section(finding: Finding) -> _Html:
    parts = [_tag("h2", finding.claim, " ", _badge(finding.verdict)), _tag("p", finding.method)]
    if finding.not_run:
        parts.append(_tag("p", f"Not run: {finding.not_run}"))
    else:
        parts += (part for measurement in finding.measurements for part in _chart(measurement))
        parts += _tag("h3", "Checks"), _tag("table", *map(_check, finding.checks), kind="chart")
    return _tag("section", *parts, id=finding.name)


def render(survey: Survey) -> str:
    title = f"Claims about Hopper, measured on {survey.machine['card']}"
    summary = (
        _tag("tr", *(_tag("td", cell) for cell in (_tag("a", f.name, href=f"#{f.name}"), f.claim, _badge(f.verdict))))
        for f in survey.findings
    )
    head = _tag(
        "head",
        _Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        _tag("title", title),
        _tag("style", _Html(_STYLE)),
    )
    body = _tag(
        "body",
        _tag("h1", title),
        _note(", ".join(f"{key} {value}" for key, value in survey.machine.items())),
        _tag("table", *summary),
        _note(f"{RULE} In a chart, the bar is the median, the line its spread, and green the range that is needed."),
        *map(_section, survey.findings),
    )
    return f"<!doctype html>\n{_tag('html', head, body, lang='en')}\n"

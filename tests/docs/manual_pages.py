"""The README and the pages under docs/, parsed."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


class Block(NamedTuple):
    page: str
    section: str  # such as "serving#on-one-gpu"
    line: int
    source: str


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(text_of(page))


def _with_anchors(page):
    """Each token, with the anchor that GitHub gives the heading above it."""
    anchor, tokens = "", _tokens(page)
    for at, token in enumerate(tokens):
        if token.type == "heading_open":
            anchor = re.sub(r"[^\w -]", "", tokens[at + 1].content.lower()).replace(" ", "-")
        yield anchor, token


def anchors(page):
    return {anchor for anchor, _ in _with_anchors(page)}


def links(page):
    children = [child for token in _tokens(page) for child in token.children or ()]
    return [child.attrs[key] for child in children for key in ("href", "src") if key in child.attrs]


def blocks(page, language):
    fences = [(anchor, token) for anchor, token in _with_anchors(page) if token.type == "fence"]
    return [
        Block(page, f"{page}#{at}", token.map[0] + 1, token.content) for at, token in fences if token.info == language
    ]

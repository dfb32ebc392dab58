"""The manual's links, chart, commands and lists of names, against the files and the code."""

import re
import runpy
import shlex
from types import SimpleNamespace
from urllib.parse import urlsplit
from xml.etree import ElementTree

import pytest
from manual_pages import PAGES, ROOT, anchors, blocks, links, text_of

import warploom as wl
from warploom import cli
from warploom.bench import SUITES
from warploom.runtime.settings import OPERATORS

chart = SimpleNamespace(**runpy.run_path(ROOT / "benchmarks/headline_chart.py"))


def leads_somewhere(page, link):
    parts = urlsplit(link)
    target = (PAGES[page].parent / parts.path).resolve() if parts.path else PAGES[page]
    return parts.scheme or (target.exists() and (not parts.fragment or parts.fragment in anchors(target.stem)))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    assert not [link for link in links(page) if not leads_somewhere(page, link)]


def test_the_readme_lists_every_page():
    table = text_of("README").partition("\n## Documentation\n")[2]
    assert sorted(re.findall(r"\(docs/(.*?)\.md\)", table)) == sorted(PAGES.keys() - {"README"})


def test_the_paths_that_contributors_are_sent_to_exist():
    named = re.findall(r"`(\w[\w./]*(?:/[\w.]*|\.py|\.cuh))`", text_of("contributing"))
    roots = [ROOT, ROOT / "src/warploom"]
    names = {path.name for path in roots[1].rglob("*")}
    missing = {path for path in named if path not in names and not any((root / path).exists() for root in roots)}
    assert missing == {"ops/NAME/api.py"}


def test_the_commands_in_shell_blocks_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.source.splitlines()]
    commands = [words for line in lines if "$(" not in line and "warploom" in (words := shlex.split(line, True))]
    assert len(commands) > 20
    for words in commands:
        assert cli._parse(words[words.index("warploom") + 1 :]).run


def test_the_public_names_are_all_described_and_no_others():
    described = {name for page in PAGES for name in re.findall(r"\bwl\.(\w+)", text_of(page))}
    assert described == {*wl.__all__, "pipeline", "planner"}


@pytest.mark.parametrize(
    "page, form, names",
    [
        ("commands", "| [`warploom {}`]", cli.COMMANDS),
        ("commands", "`{}`", SUITES),
        ("commands", '`"{}"`', OPERATORS),
    ],
    ids=["commands", "suites", "disable"],
)
def test_a_list_is_complete(page, form, names):
    assert not [name for name in names if form.format(name) not in text_of(page)]


def words_in(svg):
    """Not its bytes, which change with matplotlib's version. The bars are drawn from these figures."""
    return [text.text for text in ElementTree.parse(svg).findall(".//{*}text")]


def test_the_chart_shows_the_readmes_table(tmp_path):
    rows = chart.read_table(text_of("README"))
    chart.draw(rows, fresh := tmp_path / "speed.svg")
    assert rows and {cell for row in rows for cell in row} <= set(words_in(fresh))
    assert words_in(chart.CHART) == words_in(fresh), "run python benchmarks/headline_chart.py"


def test_the_chart_refuses_a_cell_that_is_not_one_figure():
    with pytest.raises(ValueError, match="speed-up of 'LSTM' must be one figure"):
        chart.read_table("\n## Speed\n| Work | Speed-up | Over |\n|---|---|---|\n| LSTM | 2 to 3 | cuDNN |\n")

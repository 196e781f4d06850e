"""The manual's links resolve, and the parser accepts its commands."""

import re
import shlex

import pytest

from perception.cli.main import build_parser
from support.data import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("models/*/README.md")]
parametrize_pages = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: str(page.relative_to(ROOT))
)


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@parametrize_pages
def test_docs_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        assert not anchor or anchor in find_anchors(target)


def test_parser_accepts_documented_commands():
    text = "\n".join(page.read_text() for page in PAGES)
    lines = re.findall(r"^ *(?:\w+=\S+ )?perception (.*)", text, re.MULTILINE)
    assert lines
    for line in lines:
        assert build_parser().parse_args(shlex.split(line, comments=True)).run


def test_readme_lists_every_page():
    listed = set(re.findall(r"\| \[.*?\]\((docs/.*?)\)", PAGES[0].read_text()))
    assert listed == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}

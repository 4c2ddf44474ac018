"""The manual leads only to what exists, and leaves out no page or variable."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]

pytestmark = pytest.mark.skipif(not PAGES, reason="the tests were copied without the documentation")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_every_page_has_one():
    reached, broken = {ROOT / "README.md"}, []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
            target = (page.parent / path).resolve() if path else page
            reached.add(target)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    assert set(PAGES) <= reached


def test_every_named_source_exists():
    named = {
        path for page in PAGES for path in re.findall(r"`((?:src|python|tests|scripts|tools)/[\w/.-]*)`", prose(page))
    }
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_table_has_every_variable():
    sources = [*ROOT.glob("src/**/*.cpp"), *ROOT.glob("python/**/*.py"), *ROOT.glob("scripts/*")]
    read = {name for source in sources for name in re.findall(r'(?:"|\$\{?)(MATMILL_[A-Z_]+)', source.read_text())}
    assert "MATMILL_TUNING" in read
    assert read <= set(re.findall(r"MATMILL_[A-Z_]+", (ROOT / "docs/environment.md").read_text()))

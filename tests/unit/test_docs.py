"""The manual's links and paths lead somewhere, and the messages that it quotes exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = "benchmarks|configs|dashboards|examples|platform|tests|trainers"


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """Returns the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yields each relative link's text, its file and its anchor."""
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield link, (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    broken = [
        link
        for link, target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_file_of_the_repository_that_a_page_names_exists(page):
    named = re.findall(rf"(?<![\w/.-])(?:{FOLDERS})/[\w/.-]+\.(?:py|yaml|sh)\b", page.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_troubleshooting_quotes_real_messages():
    files = [
        f for top in ("platform", "trainers", "dashboards") for f in (ROOT / top).rglob("*.py")
    ]
    source = re.sub(r'"\s+f?"', "", "".join(file.read_text() for file in files))  # joins literals
    quoted = re.findall(r"(?m)^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text())
    fragments = [fragment.strip() for message in quoted for fragment in message.split("…")]
    assert fragments
    assert [fragment for fragment in fragments if fragment not in source] == []


def test_the_readme_links_to_every_page():
    assert {target for _, target, _ in links(PAGES[0])} >= set(PAGES[1:])

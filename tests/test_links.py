"""Every relative link in the README and the manual leads to a file, and every #anchor to a heading."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    """The page without its fenced code, in which `#` begins a comment and not a heading."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """The anchors that GitHub makes of the page's headings. It numbers those that repeat."""
    seen = Counter()
    for heading in re.findall(r"(?m)^#{1,6} +(.+)$", prose(page)):
        anchor = re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def broken_links(page):
    without_code = re.sub(r"`[^`\n]*`", "", prose(page))
    for link in re.findall(r"\]\(([^)\s]+)", without_code):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        names_a_heading = url.fragment and target.suffix == ".md"
        if not target.exists() or (names_a_heading and unquote(url.fragment) not in anchors(target)):
            yield link


def test_missing_files_and_headings_are_noticed(tmp_path):
    (tmp_path / "other.md").write_text("# `wb eval`, in short\n## Twice\n## Twice\n```sh\n# comment\n```\n")
    good = ["other.md", "other.md#wb-eval-in-short", "other.md#twice-1", "#here", "https://example.com/a.md"]
    bad = ["gone.md", "gone.svg", "other.md#comment", "other.md#twice-2", "other.md#here", "#twice"]
    page = tmp_path / "page.md"
    page.write_text("# Here\n`calls[0](x)`\n" + "\n".join(f"[`a`\nlink]({link})" for link in good + bad))
    assert list(broken_links(page)) == bad


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert list(broken_links(page)) == []

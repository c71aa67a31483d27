import re

import pytest

from tests.docs.pages import PAGES, ROOT, prose


def links(page):
    """Where the page's relative links lead, as (file, anchor)."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    targets = [link.partition("#") for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", text)]
    return [(((ROOT / page).parent / name).resolve() if name else ROOT / page, anchor) for name, _, anchor in targets]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = [(path, name) for path, name in links(page) if not path.exists() or (name and name not in anchors(path))]
    assert not broken


def test_the_readme_links_to_every_page():
    assert {ROOT / page for page in PAGES[1:]} <= {path for path, _ in links("README.md")}

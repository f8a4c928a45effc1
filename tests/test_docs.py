"""Checks that the links, anchors and source paths in the docs exist, and so do the pages that the source names."""

import re

import pytest

from tests.commands import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PACKAGES = ("actors", "driver", "tandem")
FOLDERS = (*PACKAGES, "benchmarks", "examples", "experiments", "image", "scripts", "tests", "tools")
SOURCE_PATH = re.compile(rf"(?<![\w/.-])(?:{'|'.join(FOLDERS)})/[\w./-]*(?<!\.)")
NOT_OURS = {"tandem/", "scripts/models/NAME.sh"}
"""A folder on Lepton's storage, and a pattern."""


def exists(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not (anchor and target.exists()):
        return target.exists()
    prose = re.sub(r"(?ms)^```.*?^```", "", target.read_text())  # A comment in a code block is not a heading.
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_paths_exist(page):
    text = page.read_text()
    broken = [link for link in re.findall(r"\]\((?!http)([^)\s]+)\)", text) if not exists(link, page)]
    broken += [path for path in set(SOURCE_PATH.findall(text)) - NOT_OURS if not (ROOT / path).exists()]
    broken += [name for name in re.findall(r"`(test_\w+\.py)`", text) if not any(ROOT.glob(f"tests/**/{name}"))]
    assert broken == []


def test_the_pages_that_the_source_names_exist():
    files = [*(path for each in PACKAGES for path in ROOT.glob(f"{each}/**/*.py")), *ROOT.glob("experiments/*.yaml")]
    links = {link for path in files for link in re.findall(r"docs/\w+\.md(?:#[\w-]+)?", path.read_text())}
    assert links
    assert [link for link in links if not exists(link, ROOT / "README.md")] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\(docs/(\w+\.md)\)", PAGES[0].read_text())
    assert sorted(listed) == [page.name for page in PAGES[2:]]


def test_the_recipes_show_the_example_files_that_the_tests_run():
    shown = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    files = [(ROOT / f"examples/extending/{name}.py").read_text() for name in ("reward", "algorithm", "family")]
    assert shown == [text.split('"""\n\n', 1)[1] for text in files]

"""Rules for the source tree that import-linter can't hold."""

import ast
from collections import Counter, defaultdict

from tests.commands import ROOT

SOURCES = [path for package in ("actors", "driver", "tandem") for path in (ROOT / package).rglob("*.py")]


def test_no_folder_has_more_than_12_modules():
    sizes = Counter(path.parent for path in SOURCES if not path.name.startswith("__"))
    del sizes[ROOT / "tandem/models/families"]  # It is a list, with a file for each.
    assert max(sizes.values()) <= 12, sizes.most_common(3)


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for path in [*SOURCES, *(ROOT / "benchmarks").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(str(path.relative_to(ROOT)))
    assert "Sample" in files
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}

"""Each failure in the first table of docs/restarts.md has one drill, which `make test-drills` runs."""

import importlib
import re
from pathlib import Path

from tests.commands import ROOT

ROWS = [
    "driver",
    "rank",
    "trainer error",
    "job",
    "session",
    "agent",
    "server",
    "node",
    "head",
    "NaN gradient",
    "spike",
    "divergence",
    "full disk",
    "damaged checkpoint",
    "wrong weights",
]
"""The names that `@pytest.mark.drill` gives the table's rows, in the table's order."""


def test_every_row_of_the_table_has_a_name():
    table = re.search(r"(?m)(^\|.*\n)+", (ROOT / "docs/restarts.md").read_text())[0]
    _header, _rule, *rows = table.splitlines()
    assert len(rows) == len(ROWS), "A new row needs a name in ROWS, and a test with @pytest.mark.drill(NAME)."


def test_every_row_has_exactly_one_drill():
    files = Path(__file__).parent.glob("test_*.py")
    modules = [importlib.import_module(f"tests.end_to_end.{file.stem}") for file in files]
    tests = [test for module in modules for name, test in vars(module).items() if name.startswith("test_")]
    marks = [mark for test in tests for mark in getattr(test, "pytestmark", []) if mark.name == "drill"]
    assert sorted(row for mark in marks for row in mark.args) == sorted(ROWS)

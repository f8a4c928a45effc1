import sys

import pytest

from tests.commands import ROOT, User, succeeded

pytestmark = [pytest.mark.gpu, pytest.mark.pretend_gpu]


def test_the_benchmark_gives_a_line_for_each_side_of_each_case(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--rounds=1"]
    lines = succeeded(User(tmp_path, PYTHONPATH=ROOT).run(*command)).stdout.splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| ")]
    trained = [(shape, side) for shape in ("dense", "shared-prompts", "experts") for side in ("transformers", "Tandem")]
    assert [tuple(row[:2]) for row in rows[2:8]] == trained
    assert all(float(row[3]) > 0 and "planned" in row[-1] for row in rows[3:8:2])
    assert [row[0][:10] for row in rows[10:]] == ["The embedd", "`generate`", "`generate`"]

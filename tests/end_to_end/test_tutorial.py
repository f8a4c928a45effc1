"""Runs the code blocks of docs/tutorial.md in order, on the login node of a real Slurm cluster, with a tiny model."""

import re

import pandas as pd
import pytest

from tests import tiny
from tests.commands import ROOT, read_lines, steps_of, succeeded, wait_for
from tests.driver.launchers.conftest import Visitor, two_nodes

pytestmark = pytest.mark.services

# A tiny model would finish before it could be killed, so the page's reward also waits at step 16 while `hold` exists.
HOLD = """

import os, time

as_on_the_page = reward

def reward(sample):
    while sample.group >= 15 * 4 and os.path.exists({hold!r}):
        time.sleep(0.05)
    return as_on_the_page(sample)
"""


class Reader:
    """Follows the page. A block that starts with `# NAME` is saved as that file, and any other block is run."""

    def __init__(self, user, model):
        self.user, self.hold = user, user.folder / "hold"
        page = (ROOT / "docs/tutorial.md").read_text().replace("model: smollm2", f"model: {model}")
        self.blocks = re.findall(r"(?ms)^```(?!text)(\w+)\n(.*?)^```", page)

    def run_next(self, expected):
        """Saves the files up to the next command, which must contain `expected`, and returns its output."""
        language, code = self.blocks.pop(0)
        if file := re.match(r"# (\S+)\n", code):
            (self.user.folder / file[1]).write_text(code + HOLD.format(hold=str(self.hold)) * (file[1] == "grade.py"))
            return self.run_next(expected)
        assert expected in code
        interpreter = {"sh": ("bash", "-ec"), "python": ("python", "-c")}[language]
        # PARTITION overrides site.yaml, whose partition this cluster doesn't have.
        done = succeeded(self.user.run(*interpreter, code, PARTITION="main", OMP_NUM_THREADS=1))
        return done.stdout + done.stderr


@pytest.fixture
def reader(tmp_path, tmp_path_factory, qwen):
    with two_nodes(tmp_path_factory.mktemp("slurm"), "slurm") as nodes:
        yield Reader(Visitor(tmp_path, nodes), qwen)


def test_the_tutorial_leads_from_a_file_to_a_trained_model_and_to_slurm(reader, qwen):
    user, run = reader.user, reader.user.folder / "runs/stock"

    shown = reader.run_next("tandem data")
    assert "6 eggs, 9 pens, 5 books. How many pens?<|im_end|>\n<|im_start|>assistant\nThe answer is\n" in shown
    assert "512 rows" in shown
    assert re.findall(r"line \d: (\S+)", reader.run_next("tandem score")) == ["1", "0.1", "0"]
    assert f"dir: {run}" in reader.run_next("--dry-run")
    assert not run.exists()

    assert "Held-out accuracy went from" in reader.run_next("tandem run stock.yaml\n")
    assert [line["step"] for line in steps_of(run)] == list(range(1, 13))
    (run / "report.html").unlink()
    assert "step 12/12" in reader.run_next("tandem report")
    assert (run / "report.html").exists()
    assert re.search(r"response +label +reward\n0 ", reader.run_next("read_parquet"))

    reader.hold.touch()
    reader.run_next("--detach")
    wait_for(lambda: len(steps_of(run)) == 15)
    check_the_kill(reader, run)

    questions = [row["question"] for row in read_lines(user.folder / "test.jsonl")[:4]]
    answers = reader.run_next("pipeline")
    assert all(f"{question} The answer is" in answers for question in questions)
    before, after = tiny.stored(qwen), tiny.stored(run / "hf")
    assert [name for name in before if before[name].equal(after[name])] == []
    reader.run_next("tandem down")
    assert user.nodes.strays() == []

    submitted = reader.run_next("--on slurm")
    assert "#SBATCH --account=lab" in submitted
    assert "2 nodes: n1, n2" in submitted
    status = user.status("runs/stock-slurm")
    assert (status["state"], status["step"], status["launch"]["service"]) == ("finished", 12, "slurm")
    assert reader.blocks == []


def check_the_kill(reader, run):
    """The next trainer retrains nothing, and the server is never restarted."""
    servers = [each["pid"] for each in reader.user.status(run)["servers"]]
    journal = {path: path.stat().st_mtime_ns for path in run.glob("rollouts/*.parquet")}
    assert len(journal) == 15

    reader.run_next("kill -9")
    wait_for(lambda: "from the checkpoint in memory" in (run / "logs/job.log").read_text())
    assert [each["pid"] for each in reader.user.status(run)["servers"]] == servers != []
    reader.hold.unlink()
    assert "Attempt 3" in reader.run_next("tandem logs -f")

    assert [line["step"] for line in steps_of(run)] == list(range(1, 25))
    assert {path: path.stat().st_mtime_ns for path in journal} == journal
    assert len(pd.read_parquet(run / "rollouts")) == 24 * 4 * 8

"""With the real client."""

import json
from http.server import BaseHTTPRequestHandler

import pytest

from tandem.run.journal import read_batch
from tests import wandb_files
from tests.commands import record_of, serving, steps_of, wait_for


@pytest.mark.services
def test_offline_a_killed_and_resumed_run_is_one_run_with_every_step(drill):
    drill.settings |= {"wandb.mode": "offline", "wandb.project": "trials", "run.tag": "b", "wandb.samples_every": 4}
    drill.arm("optimizer-4")
    drill.start()
    with drill.at("optimizer-4"):
        wait_for(lambda: list(drill.dir.glob("wandb/offline-run-*")))
        drill.send("job")
        drill.ends(1)
    assert "wandb sync" in drill.run()

    [folder] = drill.dir.glob("wandb/offline-run-*")
    [run] = [each.run for each in wandb_files.records(folder) if each.HasField("run")][:1]
    assert (run.run_id, run.project) == (record_of(drill.dir)["wandb_id"], "trials")
    assert (run.run_group, run.display_name) == ("run", "run-b")
    rows, lines = wandb_files.history(folder), {line["step"]: line for line in steps_of(drill.dir)}
    assert [(row["step"], row["reward"]) for row in rows if "reward" in row] == [
        (step, lines[step]["reward"]) for step in range(1, 7)
    ]
    assert {row["attempt"] for row in rows} == {1, 2}
    assert [row["step"] for row in rows if "eval/reward" in row] == [0, 6]
    tables = [json.loads(path.read_text())["data"] for path in folder.glob("files/media/table/*.json")]
    assert {table[0][0]: [row[5] for row in table] for table in tables} == {
        step: [each.reward for each in read_batch(drill.dir / "rollouts", step)] for step in (1, 4, 6)
    }
    assert "Killed, or its machine was lost." in (drill.dir / "report.html").read_text()


class Down(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_error(503)

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_key_turns_it_on_and_an_outage_loses_nothing(drill, unbroken):
    with serving(Down) as url:
        drill.env = {"WANDB_MODE": None, "WANDB_BASE_URL": url, "WANDB_API_KEY": "0" * 40}
        drill.env |= dict.fromkeys(("HTTP_PROXY", "http_proxy", "HTTPS_PROXY"))
        output = drill.run()
    assert "WARNING: W&B did not take the run" in output
    assert drill.same_bits_as(unbroken)
    [folder] = drill.dir.glob("wandb/offline-run-*")
    assert [row["step"] for row in wandb_files.history(folder) if "reward" in row] == [1, 2, 3, 4, 5, 6]

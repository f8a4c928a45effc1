"""Trainer and embedded engine take turns."""

import pytest

from tests.end_to_end.retrace import check_transformers_retraces
from tests.end_to_end.test_kills import check_nothing_was_done_twice, kill_at

pytestmark = pytest.mark.slow

COLOCATED = {"rollout.colocate": True, "rollout.sync": "handles"}


def test_taking_turns_changes_no_bit_whoever_is_killed(drill, unbroken):
    drill.settings |= COLOCATED
    drill.arm("generation-2", "optimizer-3", "generation-5", "forward-6")
    drill.start()
    kill_at(drill, "generation-2", "rank")
    with drill.at("optimizer-3"):
        drill.send("server")
        drill.until(lambda: "Replacing it" in (drill.dir / "logs/session.log").read_text())
        assert drill.server_pids == []  # It would start into the trainer's memory.
    kill_at(drill, "generation-5", "job")
    kill_at(drill, "forward-6", "session")
    drill.ends(0)
    check_nothing_was_done_twice(drill)
    assert drill.same_bits_as(unbroken)


def test_four_ranks_in_two_replicas_go_on_as_one_rank(drill, qwen):
    drill.settings |= COLOCATED
    drill.run("--trainer.tp=2", "--trainer.dp=2", "--rollout.servers=2", "--run.steps=4")
    drill.run()
    check_transformers_retraces(drill.dir, qwen)

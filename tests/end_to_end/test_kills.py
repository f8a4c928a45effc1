"""SIGKILL or SIGSTOP of every process at every moment, against the bits of an unbroken run."""

import json
import os
import signal
from collections import Counter

import pytest

from tests.commands import alive, flags, steps_of, succeeded, wait_for

slow = pytest.mark.slow

MOMENTS = ["generation-2", "optimizer-3", "checkpoint-4", "push-6"]


def kill_at(drill, moment, victim, index=0):
    with drill.at(moment):
        drill.send(victim, index=index)
    if victim == "job":
        assert "was killed by signal 9" in drill.ends(1)
        assert "The servers stay up" in drill.output
        drill.start()


def check_nothing_was_done_twice(drill):
    assert sorted(Counter(seed for [seed] in drill.log("generated")).values()) == [1] * 48
    rows_by_step = {step: rows for step, *rows in drill.log("trained")}  # The last time is the one in the weights.
    assert sorted(int(row) for rows in rows_by_step.values() for row in rows) == list(range(12))


def test_a_killed_trainer_and_a_killed_job_cost_no_sample_and_no_bit(drill, unbroken):
    drill.arm("optimizer-3", "generation-5", "push-6")
    drill.start()
    with drill.at("optimizer-3"):
        second = drill.user.tandem("run", *flags(drill.settings))
        assert (second.returncode, "Another job is training" in second.stderr) == (2, True)
        status = json.loads(succeeded(drill.user.tandem("status", drill.dir, "--json")).stdout)
        assert (status["state"], status["step"], status["servers"][0]["weight_version"]) == ("running", 2, "1.2")
        assert all(map(alive, [status["job_pid"], status["session_pid"], *status["trainer_pids"]]))
        drill.send("rank")
    drill.says("Rank 0 died while training step 3")
    kill_at(drill, "generation-5", "job")
    with drill.at("push-6"):
        assert drill.server_pids == [server["pid"] for server in status["servers"]]
    drill.ends(0)
    check_nothing_was_done_twice(drill)
    assert drill.same_bits_as(unbroken)
    wait_for(lambda: not drill.status.on_cluster, 30)


@slow
@pytest.mark.parametrize("victim", ["job", "rank", "session", "server"])
def test_a_kill_in_every_phase(victim, drill, unbroken):
    drill.settings["run.max_restarts"] = 4
    drill.arm(*MOMENTS)
    drill.start()
    servers = set()
    for moment in MOMENTS:
        drill.until((drill.faults / f"{moment}.reached").exists)
        if moment == "checkpoint-4":  # The steps go on while it is written.
            drill.arm("generation-6")
            with drill.at("generation-6"):
                servers |= set(drill.server_pids)
                kill_at(drill, moment, victim)
        else:
            servers |= set(drill.server_pids)
            kill_at(drill, moment, victim)
    drill.ends(0)
    assert drill.same_bits_as(unbroken)
    assert len(servers) == (4 if victim == "server" else 1)
    if victim in ("job", "rank"):
        check_nothing_was_done_twice(drill)


@slow
def test_the_head_is_killed_in_every_phase_and_the_folder_moved(lone_drill, unbroken):
    drill = lone_drill
    for moment, part in zip(MOMENTS, ["gcs_server", "raylet", "machine", "ray start"], strict=True):
        drill.arm(moment)
        drill.start()
        with drill.at(moment):
            drill.kill_head(part)
            assert "The same command goes on" in drill.ends(1)
    succeeded(drill.user.tandem("down"))
    assert drill.status.state == "failed"
    drill.settings["run.dir"] = drill.dir.rename(drill.user.folder / "moved")
    drill.user.home.rename(drill.user.folder / "lost home")
    drill.run()
    assert drill.same_bits_as(unbroken)


@slow
def test_one_of_two_ranks_and_one_of_two_servers(drill, make_drill):
    reference, layout = make_drill(), {"trainer.dp": 2, "rollout.servers": 2, "rollout.prompts": 4}
    reference.settings |= layout
    reference.run()
    drill.settings |= layout
    drill.arm("generation-2", "optimizer-3", "push-4", "checkpoint-6")
    drill.start()
    kill_at(drill, "generation-2", "server", 1)
    kill_at(drill, "optimizer-3", "rank", 1)
    drill.says("Rank 1 died")
    kill_at(drill, "push-4", "server", 0)
    kill_at(drill, "checkpoint-6", "rank", 1)
    drill.ends(0)
    assert drill.same_bits_as(reference.dir)


@slow
def test_whatever_hangs_is_replaced(drill, unbroken):
    drill.settings |= {"run.hang_seconds": 6, "trainer.stall_seconds": 6}
    cases = {"generation-2": "server", "generation-3": "session", "optimizer-4": "rank", "push-5": "server"}
    drill.arm(*cases, "forward-6")
    drill.start()
    frozen = []
    for moment, victim in cases.items():
        with drill.at(moment):
            frozen.append(drill.send(victim, signal.SIGSTOP))
    with drill.at("forward-6"):  # Its process is well, and its work stands still.
        drill.says("1 more restart left")
    output = drill.ends(0)
    assert all(text in output for text in ("gave no answer", "session gave no sign", "Rank 0 gave no sign"))
    assert "in _update" in (drill.dir / "logs/trainer-0.log").read_text()
    assert drill.same_bits_as(unbroken)
    wait_for(lambda: not any(map(alive, frozen)), 30)


@slow
def test_a_frozen_job_is_deposed_and_can_do_no_harm_when_it_wakes(drill, unbroken):
    drill.arm("optimizer-3")
    drill.start()
    first_driver = drill.driver
    with drill.at("optimizer-3"):
        frozen, servers = drill.send("job", signal.SIGSTOP), drill.server_pids
    drill.arm("generation-5")
    drill.start()
    with drill.at("generation-5"):
        before = (drill.dir / "metrics.jsonl").read_text()
        os.kill(frozen, signal.SIGCONT)
        assert first_driver.wait(60) == 1
        assert (drill.dir / "metrics.jsonl").read_text() == before
        assert (drill.status.state, drill.server_pids) == ("running", servers)
    assert "Replacing" not in drill.ends(0)
    assert [line["attempt"] for line in steps_of(drill.dir) if line["step"] >= 3] == [2, 2, 2, 2]
    assert drill.same_bits_as(unbroken)

"""SIGKILL or SIGSTOP of every process at every moment, against the bits of an unbroken run."""

import json
import os
import signal
from collections import Counter
from itertools import pairwise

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


@pytest.mark.drill("job")
@pytest.mark.slow
def test_a_killed_trainer_and_a_killed_job_cost_no_sample_and_no_bit(drill, unbroken, posts):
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
    with drill.at("generation-5"):
        drill.send("job")
        assert all(text in drill.ends(1) for text in ("was killed by signal 9", "The servers stay up"))
    wait_for(lambda: drill.status.journal_step == 5)  # The session finishes its batch without a job.
    wait_for(lambda: posts[-1]["event"] == "failed")
    drill.start()
    with drill.at("push-6"):
        assert drill.server_pids == [server["pid"] for server in status["servers"]]
    drill.ends(0)
    check_nothing_was_done_twice(drill)
    assert [line["step"] for line in steps_of(drill.dir)][:4] == [1, 2, 3, 4]
    assert drill.same_bits_as(unbroken)
    wait_for(lambda: not drill.status.on_cluster, 30)
    assert [each["event"] for each in posts] == ["recovery", "failed", "finished"]
    assert 0.2 < json.loads(succeeded(drill.user.tandem("status", drill.dir, "--json")).stdout)["lost_fraction"] < 1


@slow
@pytest.mark.drill("rank")
def test_a_hung_rank_is_replaced_and_past_max_restarts_the_same_command_goes_on(drill, unbroken):
    drill.settings |= {"run.hang_seconds": 8, "run.max_restarts": 1}
    drill.arm("optimizer-2", "generation-5", "push-6")
    drill.start()
    with drill.at("optimizer-2"):
        [server], frozen = drill.server_pids, drill.send("rank", signal.SIGSTOP)
    with drill.at("generation-5"):
        assert (drill.status.attempt, alive(frozen)) == (2, False)
        drill.send("rank")
        output = drill.ends(1)
    assert all(text in output for text in ("Rank 0 gave no sign", "Rank 0 died", "run.max_restarts is 1")), output
    drill.start()
    with drill.at("push-6"):
        assert drill.server_pids == [server]
    drill.ends(0)
    check_nothing_was_done_twice(drill)
    assert drill.same_bits_as(unbroken)


@slow
@pytest.mark.drill("driver", "session", "server")
def test_a_run_finishes_by_itself_after_losing_its_driver_its_session_and_two_servers(drill, unbroken):
    drill.settings["run.hang_seconds"] = 8
    drill.arm("optimizer-1", "generation-2", "generation-3", "generation-5", "optimizer-6")
    scored = []

    def pids():
        status = drill.status
        [rank], [server] = status.trainer_pids, status.servers
        return {"job": status.job_pid, "rank": rank, "session": status.session_pid, "server": server["pid"]}

    def strike(victim, number, step):
        """Signals the victim once the step's first group is saved. Returns the pids from just before."""
        with drill.at(f"generation-{step}"):
            drill.until(lambda: list(drill.dir.glob(f"rollouts/_groups/step_{step:07d}_*")))
            scored.extend(drill.log("generated")[-4:])
            before = pids()
            drill.send(victim, number)
        return before

    drill.start()
    with drill.at("optimizer-1"):
        seen = [pids()]
        drill.driver.kill()
        drill.ends(-signal.SIGKILL)
        drill.follow()
        drill.settings["data.train"].write_text("half saved")  # The next session must not read it.
    seen += [strike("session", signal.SIGKILL, 2), strike("server", signal.SIGKILL, 3)]
    seen += [strike("server", signal.SIGSTOP, 5)]
    with drill.at("optimizer-6"):
        seen += [pids()]
    output = drill.ends(0)

    replaced = [[name for name in old if old[name] != new[name]] for old, new in pairwise(seen)]
    assert replaced == [[], ["session"], ["server"], ["server"]]
    assert all(text in output for text in ("gave no answer", "step 6/6")), output
    assert (drill.status.state, drill.status.attempt) == ("finished", 1)
    assert [line["step"] for line in steps_of(drill.dir) if "recoveries" in line] == [2, 3, 5]
    assert [drill.log("generated").count(seed) for seed in scored] == [1] * 12
    assert drill.journal("weight_version") == {step: [f"1.{step - 1}"] for step in range(1, 7)}
    assert drill.same_bits_as(unbroken)


@slow
def test_a_standby_takes_over_from_memory_and_from_the_disk_if_the_copy_was_cut_short(drill, unbroken):
    drill.settings |= {"trainer.standby_seconds": 0, "checkpoint.every": 0}
    drill.arm("optimizer-3", "copy-5")
    drill.start()
    with drill.at("optimizer-3"):
        drill.until(lambda: drill.status.standby_pids)
        standbys = drill.status.standby_pids
        drill.send("rank")
    with drill.at("copy-5"):
        assert drill.status.trainer_pids == standbys
        drill.send("rank")
    drill.ends(0)
    assert [line["step"] for line in steps_of(drill.dir)] == [1, 2, 3, 4, 5, 1, 2, 3, 4, 5, 6]
    assert drill.same_bits_as(unbroken)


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


def lose_the_head_and_move_the_folder(drill, parts_by_moment):
    """Kills each part of the head in a start of its own, and then finishes the run with nothing but its folder."""
    for moment, part in parts_by_moment.items():
        drill.arm(moment)
        drill.start()
        with drill.at(moment):
            drill.kill_head(part)
            assert "The same command resumes" in drill.ends(1)
    succeeded(drill.user.tandem("down"))
    assert drill.status.state == "failed"
    drill.settings["run.dir"] = drill.dir.rename(drill.user.folder / "moved")
    drill.user.home.rename(drill.user.folder / "lost home")
    drill.run()


@slow
@pytest.mark.drill("head")
def test_the_moved_run_folder_is_enough_after_the_head_and_then_the_machine_is_lost(lone_drill, unbroken):
    lose_the_head_and_move_the_folder(lone_drill, {"optimizer-3": "gcs_server", "optimizer-5": "machine"})
    check_nothing_was_done_twice(lone_drill)
    assert lone_drill.same_bits_as(unbroken)


@slow
def test_the_head_is_killed_in_every_phase_and_the_folder_moved(lone_drill, unbroken):
    parts = ["gcs_server", "raylet", "machine", "ray start"]
    lose_the_head_and_move_the_folder(lone_drill, dict(zip(MOMENTS, parts, strict=True)))
    assert lone_drill.same_bits_as(unbroken)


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
    with drill.at("forward-6"):  # The rank's heartbeat goes on, but its micro-batch never ends.
        drill.says("1 more restart left")
    output = drill.ends(0)
    assert all(text in output for text in ("gave no answer", "session gave no sign", "Rank 0 gave no sign"))
    assert "in _gradient" in (drill.dir / "logs/trainer-0.log").read_text()
    assert drill.same_bits_as(unbroken)
    wait_for(lambda: not any(map(alive, frozen)), 30)


@slow
def test_a_frozen_job_is_replaced_and_can_do_no_harm_when_it_wakes(drill, unbroken):
    drill.arm("optimizer-3")
    drill.start()
    first_driver = drill.driver
    with drill.at("optimizer-3"):
        frozen, [server] = drill.send("job", signal.SIGSTOP), drill.server_pids
    drill.arm("generation-5")
    drill.start()
    with drill.at("generation-5"):
        before = (drill.dir / "metrics.jsonl").read_text()
        os.kill(frozen, signal.SIGCONT)
        assert first_driver.wait(60) == 1
        assert (drill.dir / "metrics.jsonl").read_text() == before
        assert (drill.status.state, drill.server_pids) == ("running", [server])
    assert "Replacing" not in drill.ends(0)
    assert [line["attempt"] for line in steps_of(drill.dir) if line["step"] >= 3] == [2, 2, 2, 2]
    assert drill.same_bits_as(unbroken)

"""Stopping on purpose."""

import json
import signal
import time

import pytest

from tests.commands import alive, finish, succeeded, wait_for

slow = pytest.mark.slow


@pytest.mark.slow
def test_ctrl_c_saves_the_step_and_tandem_stop_frees_the_servers(drill):
    drill.arm("generation-4")
    drill.start()
    with drill.at("generation-4"):
        drill.driver.send_signal(signal.SIGINT)
        output = drill.ends(130)
    assert all(text in output for text in ("checkpoint of step 3 is saved", "The servers stay up", "head stays up"))
    [held] = json.loads(succeeded(drill.user.tandem("status", "--json")).stdout)["runs"]
    assert (held["run_dir"], held["state"], held["checkpoint_step"]) == (str(drill.dir), "stopped", 3)
    assert f"process {held['servers'][0]['pid']}" in succeeded(drill.user.tandem("status")).stdout
    assert "step 3/6" in succeeded(drill.user.tandem("logs", drill.dir)).stdout

    assert "holds nothing" in succeeded(drill.user.tandem("stop", drill.dir)).stdout
    assert not alive(held["servers"][0]["pid"])


@slow
def test_every_way_to_stop_ends_in_the_bits_of_an_unbroken_run(drill, unbroken):
    drill.settings |= {"checkpoint.every": 0}
    for step, number in ((1, signal.SIGTERM), (2, signal.SIGUSR1)):
        drill.arm(f"optimizer-{step}")
        drill.start()
        with drill.at(f"optimizer-{step}"):
            drill.send("job", number)
        assert f"because the job got {number.name}" in drill.ends(130)
        assert (drill.status.state, drill.status.checkpoint_step, len(drill.server_pids)) == ("stopped", step, 1)

    drill.arm("generation-4")
    drill.start()
    with drill.at("generation-4"):  # As a batch system does it.
        drill.driver.send_signal(signal.SIGUSR1)
        drill.ends(130)
    assert drill.status.checkpoint_step == 3

    drill.arm("forward-5")
    drill.start()
    with drill.at("forward-5"):
        following, stopping = (drill.user.start("tandem", *verb, drill.dir) for verb in (["logs", "-f"], ["stop"]))
        wait_for((drill.dir / "live/stop").exists)
    assert "with a checkpoint at step 5, and holds nothing" in succeeded(finish(stopping)).stdout
    assert "The checkpoint of step 5 is saved" in succeeded(finish(following)).stdout
    drill.ends(130)

    drill.run()
    assert [step for step, *_ in drill.log("trained")] == list("123456")
    assert drill.same_bits_as(unbroken)


@slow
def test_a_finished_run_goes_on_when_its_steps_are_raised(drill, unbroken):
    drill.run("--run.steps=3")
    wait_for(lambda: not drill.status.on_cluster, 30)
    assert "Resuming after step 3" in drill.run()
    assert drill.same_bits_as(unbroken)


@slow
def test_a_time_budget_is_a_success_with_a_checkpoint(drill, unbroken):
    started = time.time()
    assert "(run.hours) are nearly up" in drill.run("--run.hours=0.0125", "--run.steps=100000")
    status = drill.status
    assert (status.state, status.checkpoint_step) == ("stopped", status.step)
    assert status.step > 0
    assert (drill.dir / "checkpoints/latest_checkpointed_iteration.txt").stat().st_mtime < started + 45
    wait_for(lambda: not drill.status.on_cluster, 30)


@pytest.mark.slow
def test_a_run_that_is_stopped_just_before_its_head_ends_as_stopped(lone_drill):
    lone_drill.start("--run.steps=100000")
    lone_drill.says("step 1/")
    lone_drill.driver.send_signal(signal.SIGSTOP)
    succeeded(lone_drill.user.tandem("stop", lone_drill.dir))
    succeeded(lone_drill.user.tandem("down"))
    lone_drill.driver.send_signal(signal.SIGCONT)
    assert "was lost" not in lone_drill.ends(130)

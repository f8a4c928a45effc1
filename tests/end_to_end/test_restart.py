"""Resuming a run by hand, with and without changes in between."""

import math
import shutil
import signal

import pytest
import torch

from tandem.run.journal import read_batch
from tests import tiny
from tests.commands import ROOT, alive, read_lines, steps_of, succeeded, wait_for, write_lines

slow = pytest.mark.slow


def fail_at(drill, moment):
    """Fails the run by killing its rank at that moment, and returns the servers' pids."""
    drill.settings["run.max_restarts"] = 0
    drill.arm(moment)
    drill.start()
    with drill.at(moment):
        servers = drill.server_pids
        drill.send("rank")
        assert "run.max_restarts is 0" in drill.ends(1)
    assert "The servers stay up for 30 minutes" in drill.output
    assert (drill.status.state, drill.server_pids, len(servers)) == ("failed", servers, 1)
    return servers


def servers_at(drill, moment, *words):
    """Runs to the end, and returns the servers' pids at that moment."""
    drill.arm(moment)
    drill.start(*words)
    with drill.at(moment):
        servers = drill.server_pids
    drill.ends(0)
    assert len(servers) == 1
    return servers


@pytest.mark.slow
def test_a_reward_that_always_fails_is_shown_with_the_users_line_and_idle_servers_go(drill, unbroken):
    drill.settings |= {"run.idle_minutes": 0.05, "checkpoint.load": unbroken, "data.eval": "null"}
    drill.settings["checkpoint.load_position"] = False
    drill.settings["reward.name"] = drill.settings["reward.name"].replace(":even", ":broken")
    drill.arm("generation-1")
    drill.start()
    with drill.at("generation-1"):
        [server] = drill.server_pids
    assert drill.ends(1).count('return {}["no such key"]') == 1
    left = drill.status
    assert "one/run/checkpoints/iter_0000006" in (drill.dir / "logs/trainer-0.log").read_text()
    assert (left.state, left.attempt, left.error.endswith("KeyError: 'no such key'")) == ("failed", 1, True)
    wait_for(lambda: not drill.status.on_cluster, 60)
    assert not alive(server)


@slow
def test_each_prompt_is_trained_once_though_generation_ran_on_without_a_job(drill):
    write_lines(drill.settings["data.train"], read_lines(drill.settings["data.train"])[:8])
    drill.settings |= {"data.shuffle": False, "run.steps": 4, "checkpoint.every": 1}
    drill.arm("generation-2")
    drill.start()
    with drill.at("generation-2"):
        drill.until(lambda: drill.status.checkpoint_step == 1)
        drill.send("job")
        drill.ends(1)
    wait_for(lambda: drill.status.journal_step == 2)
    drill.run()
    assert drill.log("trained") == [["1", "0", "1"], ["2", "2", "3"], ["3", "4", "5"], ["4", "6", "7"]]


@slow
def test_a_cosine_schedule_with_two_updates_a_batch_goes_on_where_it_was(drill):
    drill.settings |= {"optimizer.schedule": "cosine", "optimizer.updates": 2, "checkpoint.every": 3}
    drill.arm("generation-4")
    drill.start()
    with drill.at("generation-4"):
        drill.until(lambda: drill.status.checkpoint_step == 3)
        drill.send("job")
        drill.ends(1)
    assert "Resuming after step 3" in drill.run()
    expected = [1e-3 * (1 + math.cos(math.pi * update / 12)) / 2 for update in range(12)]
    assert [float(lr) for _, lr in drill.log("lr")] == pytest.approx(expected)


@slow
def test_the_batch_in_flight_comes_wholly_from_the_weights_of_the_step_before(drill, make_drill):
    seven = make_drill()
    seven.run("--run.steps=7")
    drill.settings |= {"run.steps": 9, "checkpoint.every": 5, "checkpoint.in_memory": False}
    drill.arm("generation-8")
    drill.start()
    with drill.at("generation-8"):  # Held until the new trainer has retrained 6 and 7.
        drill.until(lambda: drill.status.checkpoint_step == 5)
        drill.send("rank")
        drill.says("Resuming after step 5, with 2 steps to retrain")
        drill.until(lambda: [line["step"] for line in steps_of(drill.dir)][-4:] == [6, 7, 6, 7])
    drill.ends(0)
    assert drill.journal("weight_version")[8] == ["1.7"]
    model = tiny.load(seven.dir / "hf")
    for each in read_batch(drill.dir / "rollouts", 8):
        expected = tiny.logprobs(model, each.prompt_tokens, each.response_tokens, 0.7)
        assert each.logprobs.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


@slow
def test_out_of_memory_is_not_retried_and_a_lower_budget_and_another_layout_go_on(drill, unbroken):
    (drill.faults / "memory-4").write_text("130")
    drill.settings["trainer.token_budget"] = 500
    output = drill.run(code=1)
    assert "Rank 0 ran out of memory while training step 4. Lower trainer.token_budget from 500, or" in output
    assert (drill.status.attempt, drill.status.journal_step) == (1, 4)
    servers = drill.server_pids

    assert servers_at(drill, "push-6", "--trainer.token_budget=100", "--trainer.dp=2") == servers
    assert "Changed trainer.token_budget: 500 -> 100. It takes effect now." in drill.output
    assert len(drill.log("generated")) == 48
    norms = [{line["step"]: line["grad_norm"] for line in steps_of(run)} for run in (drill.dir, unbroken)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)


@slow
@pytest.mark.drill("trainer error")
def test_out_of_memory_and_a_bug_are_not_retried_and_the_mended_trainer_meets_the_same_servers(drill, unbroken):
    checkout = drill.task / "checkout"
    for name in ("actors", "driver", "tandem", "scripts", "experiments"):
        shutil.copytree(ROOT / name, checkout / name)
    shutil.copy(ROOT / "train.py", checkout)
    drill.command, drill.env = ["python", "-m", "driver.execute"], {"PYTHONPATH": checkout}
    source = checkout / "tandem/algorithms/schedule.py"
    good = source.read_text()
    source.write_text(good.replace("    done = ", "    1 / (step - 4)\n    done = "))

    (drill.faults / "memory-2").write_text("0")
    assert "Rank 0 ran out of memory while training step 2. Lower trainer.token_budget" in drill.run(code=1)
    assert (drill.status.attempt, drill.status.journal_step) == (1, 2)
    servers = drill.server_pids
    drill.disarm("memory-2")

    assert drill.run(code=1).count("    1 / (step - 4)") == 1
    assert "error: An error while training step 4:" in drill.output
    assert ("Replacing" in drill.output, "During handling" in drill.output) == (False, False)
    assert (drill.status.attempt, drill.status.journal_step) == (2, 4)
    source.write_text(good)
    assert servers_at(drill, "push-6") == servers
    assert "Changed the trainer code" in drill.output
    assert len(drill.log("generated")) == 48
    assert drill.same_bits_as(unbroken)


@slow
def test_a_changed_reward_and_rate_hold_from_the_checkpoint_on(drill, make_drill):
    servers = fail_at(drill, "push-3")
    rows, reward = drill.journal("row"), drill.task / "reward.py"
    reward.write_text(reward.read_text().replace("% 2 == 0", "% 2 == 1"))
    drill.settings["optimizer.lr"] = 0.002
    assert "add --resume" in drill.run(code=2)
    assert servers_at(drill, "push-6", "--resume") == servers
    assert "optimizer.lr: 0.001 -> 0.002. It holds from step 3 on." in drill.output
    assert "Set aside 1 journalled step from 3 on" in drill.output
    assert drill.journal("row").items() >= rows.items()
    for step, remainder in ((2, 0), (3, 1)):
        samples = read_batch(drill.dir / "rollouts", step)
        assert all(each.reward == (each.response_tokens % 2 == remainder).mean() for each in samples)
    assert [lr for _, lr in drill.log("lr")] == ["0.001"] * 3 + ["0.002"] * 4

    stopped_in_time = make_drill()  # It never knew a step 3 under the old settings.
    stopped_in_time.run("--run.steps=2")
    stopped_in_time.run("--optimizer.lr=0.002", f"--reward.name={reward}:even", "--resume")
    assert drill.same_bits_as(stopped_in_time.dir)


@slow
def test_a_changed_server_setting_restarts_only_the_servers(drill, unbroken):
    [old] = fail_at(drill, "optimizer-4")
    new = servers_at(drill, "push-6", "--env.SOME_SWITCH=1")
    assert "Restarting the servers, for a change in their environment" in drill.output
    assert (old in new, alive(old), len(drill.log("generated"))) == (False, False, 48)
    assert drill.same_bits_as(unbroken)


@slow
def test_a_branch_may_count_from_0_with_its_parents_optimizer(drill, unbroken):
    drill.run(
        "--run.steps=1", "--checkpoint.load_position=false", "--checkpoint.load", unbroken / "checkpoints/iter_0000004"
    )
    [line] = steps_of(drill.dir)
    assert line["logprob_gap"] < 1e-4
    assert "iter_0000004" in succeeded(drill.user.tandem("logs", drill.dir, "trainer-0")).stdout

    succeeded(drill.user.tandem("export", unbroken / "checkpoints/iter_0000004", drill.task / "start"))
    start, end = tiny.stored(drill.task / "start"), tiny.stored(drill.dir / "hf")
    moves = torch.cat([(end[name] - start[name]).abs().flatten() for name in start])
    assert 1e-4 < moves.median() < 8e-4  # The first step of a fresh Adam would move each weight by the rate, 1e-3.


@slow
@pytest.mark.drill("wrong weights")
def test_a_server_with_other_weights_is_found_before_an_update(drill, unbroken):
    drill.arm("garble-1", "garble-5")  # They count the server's updates.
    assert "doesn't hold the weights that it was sent" in drill.run(code=1)
    assert not (drill.faults / "generated.log").exists()
    assert "Step 4: the servers' log-probs are" in drill.run(code=1)
    assert [step for step, _ in drill.log("lr")] == ["1", "2", "3"]
    assert [path.name for path in drill.dir.glob("rollouts/_set_aside_*/*")] == ["step_0000004.parquet"]
    assert (drill.status.checkpoint_step, drill.status.journal_step) == (3, 3)
    drill.run()
    assert drill.same_bits_as(unbroken)


@slow
def test_a_half_updated_server_samples_nothing_until_it_has_whole_weights(drill, unbroken):
    servers = fail_at(drill, "push-3")
    wait_for(lambda: drill.status.servers[0]["weight_version"] is None)
    assert len(drill.log("generated")) == 24
    assert servers_at(drill, "push-6") == servers
    assert drill.journal("weight_version")[4] == ["2.3"]
    assert drill.same_bits_as(unbroken)


@slow
def test_a_trainer_that_keeps_dying_is_given_up_and_its_servers_can_be_freed_at_once(drill):
    drill.settings |= {"run.max_restarts": 1, "run.on_failure": "free"}
    drill.arm("optimizer-1", "optimizer-2")
    drill.start()
    for moment in ("optimizer-1", "optimizer-2"):
        with drill.at(moment):
            [server] = drill.server_pids
            drill.send("rank", signal.SIGSEGV)
    assert "Nothing of the run is left on the cluster" in drill.ends(1)
    wait_for(lambda: not alive(server), 30)

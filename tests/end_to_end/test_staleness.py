"""Generation that runs ahead of training."""

import json
from collections import Counter

import pytest

from benchmarks.simulation.run import simulate
from benchmarks.simulation.servers import Workload
from tandem.run.journal import read_batch
from tests import sglang
from tests.commands import steps_of, succeeded
from tests.end_to_end.retrace import check_transformers_retraces

AHEAD = {"rollout.max_staleness": 2, "run.deterministic": False, "run.steps": 8, "rollout.max_tokens": 30}


def samples_of(run_dir, num_steps=8):
    return [each for step in range(1, num_steps + 1) for each in read_batch(run_dir / "rollouts", step)]


@pytest.mark.slow
def test_weights_change_under_running_requests_and_a_killed_trainer_loses_no_sample(drill, qwen):
    drill.settings |= AHEAD | {"profile": 7}
    drill.arm("slow-decode", "optimizer-4")
    drill.start()
    with drill.at("optimizer-4"):
        drill.send("rank")
    drill.ends(0)
    check_transformers_retraces(drill.dir, qwen, 8, staleness=2)
    samples = samples_of(drill.dir)
    assert any(each.later_versions for each in samples)
    assert [each.group for each in samples] == sorted(each.group for each in samples)
    assert len(drill.log("generated")) == len(samples) == 64
    assert max(line["max_staleness"] for line in steps_of(drill.dir)) == 2

    events = json.loads((drill.dir / "profiles/step-7.json").read_text())["traceEvents"]
    slices = {each["name"]: each for each in events if each.get("ph") == "X"}
    train, product = slices["train"], slices["aten::mm"]
    assert train["ts"] < product["ts"] < train["ts"] + train["dur"]  # The job's and the rank's clocks agree.
    assert train["dur"] / 1e6 == pytest.approx(steps_of(drill.dir)[-2]["train_seconds"], abs=0.01)
    assert slices.keys() >= {"generate", "sync", "server 0", "shard"}


@pytest.mark.services
def test_sglang_continues_what_new_weights_broke_off(drill, qwen):
    drill.settings |= sglang.settings() | AHEAD | {"rollout.max_tokens": 150}
    drill.run()
    check_transformers_retraces(drill.dir, qwen, 8, staleness=2)
    assert any(each.later_versions for each in samples_of(drill.dir))


@pytest.mark.slow
def test_among_many_simulated_servers_no_long_response_is_lost_or_too_old(regular, first_runs, qwen, tmp_path):
    exports = succeeded(regular.run("bash", "-c", 'eval "$(tandem env)" && env -0')).stdout.split("\0")[:-1]
    workload, settings = Workload(slots=4, token_seconds=0.004, median=30), AHEAD | {"rollout.max_tokens": 200}
    env = dict(each.split("=", 1) for each in exports)
    lines = simulate(tmp_path / "run", qwen, 16, workload, 0.2, settings, env)
    samples, numbers = samples_of(tmp_path / "run"), Counter()
    for each in samples:  # The simulation writes the length that it means to reach into the second and third token.
        numbers[each.group] += 1
        assert len(each.response_tokens) == min(200, (each.response_tokens[1] - 3) * 256 + each.response_tokens[2] - 3)
    assert numbers == dict.fromkeys(range(64), 8)
    assert (max(line["max_staleness"] for line in lines), any(each.later_versions for each in samples)) == (2, True)
    assert [line["packed_tokens"] for line in lines] == [line["response_tokens"] for line in lines]


def test_overlap_and_delta_syncs_train_as_transformers_does(drill, qwen):
    drill.settings |= {"run.deterministic": False, "trainer.overlap": True, "trainer.token_budget": 1}
    drill.settings |= {"rollout.prompts": 4, "rollout.samples": 2, "rollout.concurrency": 1, "run.steps": 4}
    drill.settings |= {"rollout.sync": "delta", "rollout.servers": 2}
    drill.arm("slow-decode", "optimizer-2")
    drill.start()
    with drill.at("optimizer-2"):
        drill.send("server")  # The new one needs all weights, and the other only the changes.
    drill.ends(0)
    check_transformers_retraces(drill.dir, qwen, 4)
    assert any("overlap_seconds" in line for line in steps_of(drill.dir))

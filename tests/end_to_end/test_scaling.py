"""Servers that come and go while a run goes on."""

from collections import Counter

import pytest

from tests.commands import alive, succeeded, wait_for
from tests.end_to_end.retrace import check_transformers_retraces

pytestmark = pytest.mark.slow


def serving(drill):
    return [server["pid"] for server in drill.status.servers if server["weight_version"]]


def scale_up_and_down(drill):
    """Takes a run from 1 server to 3 during step 2, and back during step 4."""
    for group in (2, 6, 8):
        (drill.task / f"hold-{group}").touch()
    drill.start("--reward.timeout_seconds=600")
    drill.until((drill.task / "reached-2").exists)
    [first] = drill.server_pids
    assert "The run has 3 servers" in succeeded(drill.user.tandem("scale", drill.dir, "--servers", 3)).stdout
    pids = serving(drill)
    assert (len(pids), pids[0]) == (3, first)
    (drill.task / "hold-2").unlink()
    drill.until((drill.task / "reached-6").exists)
    succeeded(drill.user.tandem("scale", drill.dir, "--servers", 1))
    (drill.task / "hold-6").unlink()
    drill.until((drill.task / "reached-8").exists)
    assert serving(drill) == [first]
    wait_for(lambda: not any(map(alive, pids[1:])), 30)
    (drill.task / "hold-8").unlink()
    assert "Replacing" not in drill.ends(0)


@pytest.mark.drill
def test_a_run_goes_from_one_server_to_three_and_back(drill, qwen):
    scale_up_and_down(drill)
    assert sorted(Counter(seed for [seed] in drill.log("generated")).values()) == [1] * 48
    check_transformers_retraces(drill.dir, qwen)
    refused = drill.user.tandem("scale", drill.dir, "--servers", 2)
    assert (refused.returncode, "its command with --rollout.servers 2" in refused.stderr) == (2, True)


def test_a_changed_number_of_servers_restarts_none_of_the_others(drill, qwen):
    drill.settings |= {"run.max_restarts": 0}
    seen = []
    for number, moment in ((1, "optimizer-2"), (3, "optimizer-4"), (2, "optimizer-6")):
        drill.arm(moment)
        drill.start(f"--rollout.servers={number}")
        with drill.at(moment):
            seen.append(drill.server_pids)
            if number != 2:
                drill.send("rank")
        drill.ends(int(number != 2))
    assert (len(seen[1]), seen[0], seen[2]) == (3, seen[1][:1], seen[1][:2])
    assert len(drill.log("generated")) == 48
    check_transformers_retraces(drill.dir, qwen)

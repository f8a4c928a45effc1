"""Servers and nodes that come and go while a run goes on."""

import signal
import sys
from collections import Counter

import psutil
import pytest

from tests.commands import alive, steps_of, succeeded, wait_for
from tests.end_to_end.retrace import check_transformers_retraces

pytestmark = pytest.mark.slow

SECOND_NODE = """
import os, signal, sys, tempfile
from driver.cluster import head, ray_node

address, token = head.ensure().address, (ray_node.folder() / "token").read_text()
os.environ[ray_node.NODE_FOLDER] = tempfile.mkdtemp(dir=".")
flags = [f"--address={address}", f"--dashboard-agent-listen-port={ray_node.free_ports([0])[0]}"]
node = ray_node.start("127.0.0.2", token, flags, {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"})
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
try:
    signal.pause()
finally:
    ray_node.kill(node.members())
    node.end()
"""
ON_THE_HEAD = """
import os, sys, time
from driver.cluster import head

os.environ.update((ours := head.ensure()).client_env())
import ray
ray.init(ours.address, namespace="test")
while sum(node["Alive"] for node in ray.nodes()) < 2:
    time.sleep(0.2)
if sys.argv[1:] == ["fill"]:
    [here] = [node["NodeID"] for node in ray.nodes() if "node:__internal_head__" in node["Resources"]]
    free = ray._private.state.available_resources_per_node()[here]["CPU"]
    bundle = {"CPU": round(free - 0.05, 2), "node:__internal_head__": 0.001}
    assert ray.util.placement_group([bundle], lifetime="detached").wait(30)
"""


def serving(drill):
    return [server["pid"] for server in drill.status.servers if server["weight_version"]]


def scale_up_and_down(drill):
    """Takes a run from 1 server to 3 during step 2, and back during step 4."""
    for group in (2, 6, 8):
        (drill.task / f"hold-{group}").touch()
    drill.start()
    drill.until((drill.task / "reached-2").exists)
    [first] = drill.server_pids
    assert "The run has 3 servers" in succeeded(drill.user.tandem("scale", drill.dir, 3)).stdout
    pids = serving(drill)
    assert (len(pids), pids[0]) == (3, first)
    (drill.task / "hold-2").unlink()
    drill.until((drill.task / "reached-6").exists)
    succeeded(drill.user.tandem("scale", drill.dir, 1))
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
    refused = drill.user.tandem("scale", drill.dir, 2)
    assert (refused.returncode, "Start it with --rollout.servers 2" in refused.stderr) == (2, True)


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


@pytest.fixture
def add_node(user):
    nodes = []

    def add():
        nodes.append(user.start(sys.executable, "-c", SECOND_NODE))
        succeeded(user.run(sys.executable, "-c", ON_THE_HEAD))
        return nodes[-1]

    yield add
    for node in nodes:
        node.terminate()
        node.wait()


@pytest.mark.drill("node")
def test_a_run_goes_on_without_one_of_its_two_nodes_and_grows_when_it_is_back(user, add_node, lone_drill, qwen):
    drill, node = lone_drill, add_node()
    drill.settings |= {"cluster.nodes": 2, "trainer.dp": 2, "rollout.servers": 2, "run.max_restarts": 1}
    drill.arm("generation-3", "optimizer-4", "optimizer-6")
    drill.start()
    with drill.at("generation-3"):
        succeeded(user.run(sys.executable, "-c", ON_THE_HEAD, "fill"))  # Ray would move the rank there.
        there = {each.pid for each in psutil.Process(node.pid).children(recursive=True)}
        assert [len(there & {*pids}) for pids in (drill.status.trainer_pids, drill.server_pids)] == [1, 1]
        [kept] = set(drill.server_pids) - there
        node.send_signal(signal.SIGTERM)
        node.wait()
    with drill.at("optimizer-4"):
        assert (len(drill.status.trainer_pids), drill.server_pids) == (1, [kept])
        add_node()
        drill.until(lambda: len(drill.server_pids) == 2)
    with drill.at("optimizer-6"):
        assert (len(drill.status.trainer_pids), kept in drill.server_pids) == (2, True)
        drill.until(lambda: len(drill.server_pids) == 2)
    output = drill.ends(0)
    assert all(f"goes on with {dp} of its 2 data-parallel replicas" in output for dp in (1, 2))
    assert {line["step"]: line["attempt"] for line in steps_of(drill.dir)} == {1: 1, 2: 1, 3: 2, 4: 2, 5: 3, 6: 3}
    check_transformers_retraces(drill.dir, qwen)

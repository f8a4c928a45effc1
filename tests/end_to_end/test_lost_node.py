"""A run on two Ray nodes, in network namespaces with no way out, that loses one and gets it back."""

import json
import sys

import pytest

from tests.commands import steps_of, succeeded
from tests.driver.launchers.conftest import visitor  # noqa: F401 (a fixture)
from tests.end_to_end.conftest import make_task
from tests.end_to_end.drill import Drill
from tests.end_to_end.retrace import check_transformers_retraces

SECOND_NODE = """
import os, sys, tempfile, time
from pathlib import Path
from driver.cluster import ray_node

[record] = Path("home").glob("heads/n1/token")
os.environ[ray_node.NODE_FOLDER] = tempfile.mkdtemp(dir=os.getcwd())
node = ray_node.join("10.91.0.2", sys.argv[1], record.read_text())
while Path("n2-is-on").exists():
    time.sleep(0.1)
ray_node.kill(node.members())
node.end()
"""
ON_THE_HEAD = """
import os, sys, time
from driver.cluster import head

os.environ.update((ours := head.ensure()).client_env())
print(ours.address)
if sys.argv[1] != "start":
    import ray
    ray.init(ours.address, namespace="test")
    while sum(node["Alive"] for node in ray.nodes()) < 2:
        time.sleep(0.2)
if sys.argv[1] == "fill":
    [here] = [node["NodeID"] for node in ray.nodes() if "node:__internal_head__" in node["Resources"]]
    free = ray._private.state.available_resources_per_node()[here]["CPU"]
    bundle = {"CPU": round(free - 0.001, 3), "node:__internal_head__": 0.001}
    assert ray.util.placement_group([bundle], lifetime="detached").wait(30)
"""


@pytest.mark.slow
@pytest.mark.drill("node")
def test_a_run_goes_on_without_one_of_its_two_nodes_and_grows_when_it_is_back(visitor, qwen):  # noqa: F811
    def on_the_head(action):
        return succeeded(visitor.run("timeout", 200, sys.executable, "-c", ON_THE_HEAD, action)).stdout.split()[0]

    def add_node():
        (visitor.folder / "n2-is-on").touch()
        node = visitor.start(visitor.on_n2, sys.executable, "-c", SECOND_NODE, address, output=None)
        on_the_head("wait")
        return node

    def running():
        """Returns the hosts of the ranks, and the servers' pids by their hosts."""
        status = visitor.status(drill.dir)
        facts = [json.loads(path.read_text()) for path in drill.dir.glob("live/trainer-*")]
        ranks = sorted(each["host"] for each in facts if each["pid"] in status["trainer_pids"])
        return ranks, {"n" + each["url"].rpartition(":")[0][-1]: each["pid"] for each in status["servers"]}

    visitor.env["MASTER_ADDR"] = "10.91.0.1"
    address, drill = on_the_head("start"), Drill(visitor, make_task(visitor.folder, qwen))
    node = add_node()
    drill.settings |= {"cluster.nodes": 2, "trainer.dp": 2, "rollout.servers": 2, "run.max_restarts": 1}
    drill.arm("optimizer-3", "optimizer-4", "optimizer-6")
    drill.start()
    with drill.at("optimizer-3"):
        on_the_head("fill")  # Or Ray would find the lost rank a place there.
        ranks, servers = running()
        assert (ranks, sorted(servers)) == (["n1", "n2"], ["n1", "n2"])
        (visitor.folder / "n2-is-on").unlink()
        node.wait()
    with drill.at("optimizer-4"):
        assert running() == (["n1"], {"n1": servers["n1"]})
        add_node()
        drill.until(lambda: len(running()[1]) == 2)
    with drill.at("optimizer-6"):
        ranks, now = running()
        assert (ranks, now["n1"]) == (["n1", "n2"], servers["n1"])
    output = drill.ends(0)
    assert all(f"goes on with {dp} of its 2 data-parallel replicas" in output for dp in (1, 2))
    assert [line["attempt"] for line in steps_of(drill.dir)][-4:] == [2, 2, 3, 3]
    check_transformers_retraces(drill.dir, qwen)

"""Places runs on a quiet Ray cluster of nodes at 127.0.0.2 and up, and writes who got what to seats.json.

Usage, in a network namespace that has only loopback: declared_gpus.py MODEL NODES GPUS_PER_NODE ARGUMENTS...
"""

import json
import os
import secrets
import sys
import tempfile
from pathlib import Path

from tests.commands import wait_for

STAND_IN = """#!{python}
import json, os, sys
told = dict(node=os.environ["SGLANG_HOST_IP"], gpus=os.environ["CUDA_VISIBLE_DEVICES"], arguments=sys.argv[3:])
told["env"] = {{name: value for name, value in os.environ.items() if name.startswith("SGLANG_")}}
print("Started", json.dumps(told | dict(key=os.environ["TANDEM_SERVER_KEY"])), flush=True)
sys.stdin.read()
"""


def place(model, arguments, number):
    import ray

    from actors.cluster.idle_reaper import free_servers
    from actors.cluster.placement import ActorNames
    from actors.cluster.reservation import reserve
    from actors.controller.rank_pool import RankPool
    from actors.controller.rollout_client import RolloutClient
    from actors.controller.trainer_group import TrainerGroup
    from driver.cluster.nodes import probe_nodes
    from driver.settings.load import parse
    from tandem.models.config import read_architecture
    from tandem.plan import Plan
    from tandem.planner.planning import plan_layout
    from tandem.run.folder import RunWriter

    config = parse([f"--model={model}", f"--run.dir=run-{number}", "--rollout.python=./stand-in", *arguments]).config
    shape, env = read_architecture(model), {"PYTHONPATH": os.environ["PYTHONPATH"]}
    layout = plan_layout(config, probe_nodes(), shape).layout
    unused = dict.fromkeys(("initial_checkpoint", "frozen_checkpoints", "data_files", "user_code"))
    unused["served_folders"] = dict.fromkeys(config.served, model)
    plan = Plan(
        config,
        shape,
        model,
        layout=layout,
        learning=dict.fromkeys(("model", "judge.model"), ""),
        one_node=False,
        env=env,
        secrets={},
        **unused,
    )
    writer, logs = RunWriter(plan.folder), plan.folder.logs
    writer.update()
    logs.mkdir()
    plan.folder.live.mkdir()

    for_trainer = reserve(plan, lambda: None)
    RolloutClient(plan, writer.fence).start_servers(for_trainer)
    ranks = TrainerGroup(RankPool(plan, for_trainer), writer.fence, attempt=1)
    ranks.wait()

    def rank(number):
        where, _, variables = (logs / f"trainer-{number}.log").read_text().partition(", with the variables ")
        return {"node": where.split()[-1], "gpus": json.loads(variables)["CUDA_VISIBLE_DEVICES"]}

    def part(server, node):
        log = logs / f"{server if isinstance(server, str) else f'server-{server}'}{f'-node-{node}' * bool(node)}.log"
        return json.loads(wait_for(lambda: log.exists() and log.read_text().partition("Started ")[2]))

    servers = [
        [part(n, node) for node, _ in enumerate(layout.parts(size))] for n, size in layout.started_servers.items()
    ]
    found = {"ranks": list(map(rank, range(layout.num_ranks))), "servers": servers, "colocated": layout.colocated}
    ranks.end()
    free_servers(ActorNames(plan))
    ray.util.remove_placement_group(for_trainer.group)
    return found


def main(model, num_nodes, gpus_per_node, *cases):
    Path("stand-in").write_text(STAND_IN.format(python=sys.executable))
    Path("stand-in").chmod(0o755)
    Path("ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as temp_dir:
        os.environ.update(HOME=str(Path.cwd()), RAY_TMPDIR=temp_dir, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/")
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(16), RAY_enable_worker_prestart="0")
        import ray
        from ray.cluster_utils import Cluster

        cluster, small = (
            Cluster(),
            {"object_store_memory": 80 << 20, "resources": {"TPU": 0}, "include_dashboard": False},
        )
        try:
            cluster.add_node(node_ip_address="127.0.0.1", num_cpus=0, **small)
            for node in range(int(num_nodes)):
                size = int(gpus_per_node)
                cluster.add_node(node_ip_address=f"127.0.0.{node + 2}", num_cpus=size, num_gpus=size, **small)
            ray.init(cluster.address, namespace="test", log_to_driver=False)
            arguments = [[f"--cluster.nodes={num_nodes}", *case.split()] for case in cases]
            Path("seats.json").write_text(json.dumps([place(Path(model), each, n) for n, each in enumerate(arguments)]))
        finally:
            ray.shutdown()
            cluster.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])

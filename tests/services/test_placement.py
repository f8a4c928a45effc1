"""Real ranks and keepers on Ray nodes that declare GPUs. A script that only reports its start stands in for SGLang."""

import json
import os
import sys

import pytest

from tests import tiny
from tests.commands import ROOT, succeeded

pytestmark = pytest.mark.services

# Ranks and servers' parts are written NODE:CUDA_VISIBLE_DEVICES, with the nodes lettered as they first appear.
A8, B8 = ([f"{node}:{gpu}" for gpu in range(8)] for node in "ab")
CASES = {
    (1, 8): {
        "--rollout.tp 2": (A8[:4], ["a:4,5", "a:6,7"]),
        "--trainer.dp 4 --rollout.tp 1 --judge.model model --judge.tp 2": (A8[:4], ["a:6", "a:7", "a:4,5"]),
        "--rollout.tp 1,4,2,1 --rollout.colocate": (A8, ["a:6", "a:0,1,2,3", "a:4,5", "a:7"]),
    },
    (2, 8): {
        "--trainer.tp 2 --trainer.dp 2 --rollout.tp 4,8": (A8[:4], ["a:4,5,6,7", "b:0,1,2,3,4,5,6,7"]),
        "--rollout.tp 4 --rollout.colocate": (A8 + B8, ["a:0,1,2,3", "a:4,5,6,7", "b:0,1,2,3", "b:4,5,6,7"]),
    },
    (4, 4): {
        "--trainer.tp 4 --rollout.tp 8": (A8[:4] + B8[:4], ["c:0,1,2,3 d:0,1,2,3"]),
        "--rollout.tp 8 --rollout.colocate": (
            [f"{node}:{gpu}" for node in "abcd" for gpu in range(4)],
            ["a:0,1,2,3 b:0,1,2,3", "c:0,1,2,3 d:0,1,2,3"],
        ),
    },
}


@pytest.mark.parametrize(("num_nodes", "gpus_per_node"), CASES)
def test_every_rank_and_server_gets_its_gpus(num_nodes, gpus_per_node, user):
    if os.geteuid():
        pytest.skip("needs root, for a network of its own")
    model = tiny.save_model(user.folder / "model", num_attention_heads=8, num_key_value_heads=8)
    cases = CASES[num_nodes, gpus_per_node]
    alone = ["unshare", "--net", "bash", "-c", 'ip link set lo up && exec "$@"', "-"]
    script = [sys.executable, ROOT / "tests/services/declared_gpus.py", model, num_nodes, gpus_per_node, *cases]
    succeeded(user.run(*alone, *script, CUDA_VISIBLE_DEVICES=None, PYTHONPATH=ROOT))

    for found, (ranks, servers) in zip(
        json.loads((user.folder / "seats.json").read_text()), cases.values(), strict=True
    ):
        nodes = list(dict.fromkeys(each["node"] for parts in [found["ranks"], *found["servers"]] for each in parts))

        def seat(process, nodes=nodes):
            return f"{'abcd'[nodes.index(process['node'])]}:{process['gpus']}"

        assert list(map(seat, found["ranks"])) == ranks
        assert [" ".join(map(seat, parts)) for parts in found["servers"]] == servers
        for parts in found["servers"]:
            options = [dict(word.partition("=")[::2] for word in part["arguments"]) for part in parts]
            assert {each["--tp-size"] for each in options} == {str(sum(len(part["gpus"].split(",")) for part in parts))}
            assert {"--enable-memory-saver" in each for each in options} == {found["colocated"]}
            for env in (part["env"] for part in parts):
                assert ("SGLANG_MEMORY_SAVER_CUDA_GRAPH" in env) == found["colocated"]
                assert set(env["SGLANG_ZMQ_ALLOWED_PEERS"].split(",")) == {
                    "127.0.0.1",
                    *(each["node"] for each in parts),
                }
            if len(parts) > 1:
                assert [(each["--nnodes"], each["--node-rank"]) for each in options] == [("2", "0"), ("2", "1")]
                assert len({each["--dist-init-addr"] for each in options}) == len({part["key"] for part in parts}) == 1
                assert options[0]["--dist-init-addr"].startswith(f"{parts[0]['node']}:")

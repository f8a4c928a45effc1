import os

import pytest

from tandem.config.load import parse
from tandem.errors import InputError
from tandem.hardware import Node, has_nvlink, this_node
from tandem.layout import plan_layout
from tests import fakes


@pytest.mark.parametrize(("num_gpus", "link", "expected"), [(8, "NV18", True), (2, "PHB", False), (1, "NV18", False)])
def test_nvlink_is_read_from_the_matrix_and_not_from_its_legend(num_gpus, link, expected):
    assert has_nvlink(fakes.topology(num_gpus, link)) is expected


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA GB200", "GB200"),
        ("NVIDIA B200", "B200"),
        ("NVIDIA GB300", "GB300"),
        ("NVIDIA GH200 480GB", None),
    ],
)
def test_the_kind_of_gpu(name, kind):
    assert Node("", 1, 1, name).kind == kind


@pytest.mark.parametrize(("visible", "expected"), [(None, 4), ("1,3", 2), ("", 0), ("-1", 0)])
def test_gpus_are_counted_as_cuda_would(visible, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{fakes.nvidia_smi(tmp_path, 'NVIDIA GB200', 4)}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    node = this_node()
    assert (node.gpus, node.nvlink) == (expected, expected > 0)


def layout(nodes, arguments=""):
    config = parse(["--model", "qwen", *arguments.split()]).config
    return plan_layout(config, [Node("n", cpus, gpus, "NVIDIA H100" if gpus else None) for cpus, gpus in nodes])


@pytest.mark.parametrize(
    ("nodes", "arguments", "expected"),
    [
        ([(2, 0)], "", ("cpu", "float32", 1, 1, False)),
        ([(8, 1)], "", ("cuda", "bfloat16", 1, 1, True)),
        ([(64, 8)], "", ("cuda", "bfloat16", 4, 4, False)),
        ([(64, 8)], "--trainer.dp 2", ("cuda", "bfloat16", 2, 6, False)),
        ([(64, 8)], "--rollout.servers 2 --trainer.dtype float32", ("cuda", "float32", 6, 2, False)),
        ([(64, 8)], "--cluster.gpus_per_node 0", ("cpu", "float32", 1, 1, False)),
        ([(4, 0), (64, 4), (64, 4)], "--cluster.nodes 2", ("cuda", "bfloat16", 4, 4, False)),
        ([(2, 0)], "--cluster.hardware GB200 --cluster.nodes 4 --cluster.autoscale", ("cuda", "bfloat16", 8, 8, False)),
        ([(8, 2)], "--cluster.gpus_per_node 4 --cluster.autoscale", ("cuda", "bfloat16", 2, 2, False)),
    ],
)
def test_the_layout_follows_the_hardware(nodes, arguments, expected):
    chosen = layout(nodes, arguments)
    assert (chosen.device, chosen.dtype, chosen.num_ranks, chosen.num_servers, chosen.colocated) == expected


@pytest.mark.parametrize(
    ("gpus", "arguments", "expected"),
    [
        (0, "", ("embedded", 1, (1,), "broadcast", "gloo")),
        (1, "", ("sglang", 1, (1,), "handles", "gloo")),
        (8, "--trainer.tp 2 --rollout.tp 2", ("sglang", 4, (2, 2), "broadcast", "nccl")),
        (8, "--rollout.tp 4,1,1", ("sglang", 2, (4, 1, 1), "broadcast", "nccl")),
        (8, "--rollout.tp 4 --rollout.colocate", ("sglang", 8, (4, 4), "handles", "gloo")),
        (8, "--trainer.dp 2 --rollout.tp 8 --rollout.colocate", ("sglang", 2, (8,), "broadcast", "gloo")),
        (8, "--rollout.urls http://a:1,http://b:1", ("attached", 8, (1, 1), "broadcast", "nccl")),
    ],
)
def test_the_servers_and_the_way_to_sync_them(gpus, arguments, expected):
    chosen = layout([(64, gpus)], arguments)
    assert (chosen.engine, chosen.num_ranks, chosen.server_sizes, chosen.sync, chosen.sync_backend) == expected


@pytest.mark.parametrize(
    ("nodes", "arguments", "message"),
    [
        ([(8, 2)], "--cluster.gpus_per_node 4", "needs 4 GPUs .* has 2"),
        ([(8, 2)], "--trainer.dp 2 --rollout.servers 2", "need 4 GPUs, but the run has 2"),
        ([(64, 8)], "--rollout.tp 8", "need 9 GPUs.* add --rollout.colocate"),
        ([(64, 8)] * 2, "--cluster.nodes 2 --rollout.tp 3", "must divide a node's 8 GPUs"),
        ([(64, 4)] * 4, "--cluster.nodes 4 --trainer.tp 8", "must divide a node's 4 GPUs"),
        ([(64, 8)], "--rollout.sync handles", "needs rollout.colocate"),
        ([(2, 0)], "--rollout.tp 2", "Add --rollout.engine sglang"),
        (
            [(2, 0)],
            "--rollout.urls http://a:1 --rollout.colocate",
            "rollout.colocate is for servers that Tandem starts",
        ),
        ([(3, 8)], "", "needs 8 CPUs .* has 3"),
        ([(2, 0)], "--cluster.gpus_per_node 1", "needs 1 GPU .* has 0. No GPU was found"),
        ([(2, 0)], "--cluster.hardware H100", "needs 8 GPUs .* has 0"),
        ([(2, 0)], "--cluster.nodes 2", "needs 2 nodes, but the cluster has 1"),
        ([(64, 8)], "--cluster.hardware GB200", "GB200, but n has NVIDIA H100"),
    ],
)
def test_a_cluster_that_is_too_small_is_refused_with_need_and_have(nodes, arguments, message):
    with pytest.raises(InputError, match=message):
        layout(nodes, arguments)

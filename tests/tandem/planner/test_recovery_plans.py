"""What the planner decides for a run that loses a trainer or a node."""

from dataclasses import replace

import pytest

from driver.settings.load import parse
from tandem.planner.elastic import with_fewer_replicas
from tandem.planner.planning import plan_layout
from tandem.system.hardware import Node
from tests.shapes import shape_of

NODE = Node("n", 64, 8, "NVIDIA H100", gpu_bytes=79 << 30)


def planned(model, arguments, nodes):
    config = parse(["--model", model, *arguments.split()]).config
    return config, plan_layout(config, nodes, shape_of(model))


@pytest.mark.parametrize(
    ("model", "arguments", "num_gpus", "dp"),
    [
        ("qwen3-0.6B", "--trainer.dp 16", 8, 8),
        ("qwen3-0.6B", "--trainer.dp 4 --trainer.tp 4", 7, 1),
        ("qwen3-0.6B", "--trainer.dp 4 --trainer.tp 4", 3, None),
        ("qwen3-8B", "--trainer.dp 16 --trainer.tp 1 --trainer.pp 1", 8, 8),
        ("qwen3-8B", "--trainer.dp 16 --trainer.tp 1 --trainer.pp 1 --trainer.recompute false", 8, None),
        ("qwen3-8B", "--trainer.dp 16 --trainer.tp 1 --trainer.pp 1", 1, None),  # 18 bytes a parameter are 137 GiB.
    ],
)
def test_a_trainer_keeps_as_many_replicas_as_fit_and_its_other_sizes(model, arguments, num_gpus, dp):
    config, plan = planned(model, f"--cluster.nodes 3 {arguments}", [NODE] * 3)
    smaller = with_fewer_replicas(config, shape_of(model), plan.layout, num_gpus)
    assert (smaller and (smaller.parallel.dp, smaller.parallel.tp)) == (dp and (dp, plan.layout.parallel.tp))


@pytest.mark.parametrize(
    ("gib", "arguments", "keeps"),
    [
        (1024, "", True),
        (256, "", False),
        (256, "--checkpoint.in_memory", True),
        (1024, "--checkpoint.in_memory=0", False),
    ],
)
def test_checkpoints_stay_in_memory_if_the_node_has_room(gib, arguments, keeps):
    """8 billion parameters take 14 bytes each in the copy, and 12 more while a checkpoint is written."""
    _, plan = planned("qwen3-8B", f"--trainer.dp 4 {arguments}", [replace(NODE, host_bytes=gib << 30)])
    assert plan.layout.checkpoints_in_memory == keeps
    assert any("every step takes 106.8 GiB" in line for line in plan.advice) == keeps

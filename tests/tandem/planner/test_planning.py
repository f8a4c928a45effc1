import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from driver.settings.load import parse
from tandem.models.scripts import all_scripts
from tandem.models.table import num_parameters
from tandem.planner.parallelism import Parallelism
from tandem.planner.planning import plan_layout
from tandem.system.errors import InputError
from tandem.system.hardware import HARDWARE, Node
from tests.shapes import shape_of

H100S = [(64, 8)]


def plan(nodes, arguments="", model="qwen3-0.6B"):
    config = parse(["--model", model, *arguments.split()]).config
    found = [Node("n", cpus, gpus, "NVIDIA H100" if gpus else None) for cpus, gpus in nodes]
    return plan_layout(config, found, shape_of(model))


def layout(nodes, arguments="", model="qwen3-0.6B"):
    return plan(nodes, arguments, model).layout


def warnings(planned):
    return [line for line in planned.advice if line.startswith("WARNING")]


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
        ([(64, 8)] * 2, "--cluster.nodes 2 --cluster.gpus_per_node 6 --rollout.tp 4", "must divide a node's 6 GPUs"),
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


@pytest.mark.parametrize(
    ("model", "arguments", "problem"),
    [
        ("qwen", "--trainer.tp 4", "trainer.tp is 4, which doesn't divide the model's 14 heads"),
        ("qwen2.5-1.5B", "--trainer.tp 3", "doesn't divide the model's 2 key-value heads"),
        ("qwen3.5-0.8B", "--trainer.cp 2", "trainer.cp can't split Gated DeltaNet"),
        ("qwen2.5-3B", "--trainer.tp 4 --lora.rank 8 --lora.targets q_proj", "needs q_proj, k_proj and v_proj"),
        ("qwen", "--trainer.pp 25", "the model has 24 layers"),
        ("qwen", "--trainer.ep 2", "the model has no experts"),
        ("qwen", "--trainer.tp 2 --trainer.pp 4 --trainer.dp 4", "need 33 GPUs, but the run has 16"),
        ("qwen3-30B-A3B", "--trainer.ep 6", "doesn't divide the model's 128 experts"),
        ("qwen3-30B-A3B", "--trainer.ep 8 --trainer.dp 4", "doesn't divide a stage's 4 ranks"),
        ("qwen3-30B-A3B", "--trainer.ep 32", "need 34 GPUs"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_one_that_can(model, arguments, problem):
    with pytest.raises(InputError, match=problem) as refusal:
        plan(H100S * 2, f"--cluster.nodes 2 {arguments}", model)
    offered = str(refusal.value).partition("A layout that can work: ")[2]
    assert offered.startswith("--trainer.")
    assert warnings(plan(H100S * 2, f"--cluster.nodes 2 {offered}", model)) == []


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("--trainer.stage_layers 20,20", r"should be 2 numbers \(trainer.pp\), with a sum of 48"),
        ("--trainer.tp 2 --trainer.sequence_parallel false", "needs trainer.sequence_parallel"),
        ("--rollout.tp 3", "doesn't divide the model's 32 heads. It can be 1, 2, 4, 8, 16, 32"),
    ],
)
def test_other_impossible_settings_are_named(arguments, problem):
    with pytest.raises(InputError, match=problem):
        plan(H100S, arguments, "qwen3-30B-A3B")


def test_the_estimate_is_a_hand_calculations():
    """Qwen3-8B has 8.19 billion parameters: 2 bytes of weights, 4 of gradients, and 12 that the replicas share."""
    memory = plan(H100S, "--trainer.tp 2 --trainer.dp 2", "qwen3-8B").memory
    found = memory.weights, memory.gradients, memory.optimizer
    assert found == pytest.approx([8.19e9 / 2 * each for each in (2, 4, 12 / 2)], rel=1e-3)


def test_a_given_layout_that_will_not_fit_is_kept_with_a_warning_and_one_that_would():
    given = "--trainer.tp 1 --trainer.pp 1 --trainer.ep 1"
    planned = plan(H100S * 4, f"--cluster.nodes 4 {given}", "qwen3-30B-A3B")
    [warning] = warnings(planned)
    assert (planned.layout.parallel.ep, planned.memory.weights) == (1, pytest.approx(2 * 30.5e9, rel=0.01))
    offered = re.search("The trainer won't fit. This would: (.*)", warning)[1]
    assert warnings(plan(H100S * 4, f"--cluster.nodes 4 {offered}", "qwen3-30B-A3B")) == []


def test_a_model_that_no_layout_fits_is_refused_unless_its_sizes_are_given():
    with pytest.raises(InputError, match=r"No layout does on 8 GPUs.* To try anyway, give the trainer's sizes"):
        plan(H100S, "", "deepseek-v3")
    trainer, server, *_ = warnings(plan(H100S, "--trainer.ep 8 --rollout.tp 8 --rollout.colocate", "deepseek-v3"))
    assert "The trainer won't fit" in trainer and "A server on 8 GPUs won't fit" in server


def test_the_budget_is_the_largest_that_fits_and_holds_the_longest_sample():
    long = plan(H100S, "--rollout.max_tokens 16000", "qwen3-8B")
    assert long.layout.token_budget >= 16_000 and long.layout.parallel.cp == 1
    assert 0.75 < long.memory.total / HARDWARE["H100"].gpu_bytes <= 0.88
    assert layout(H100S, "--trainer.token_budget 512").token_budget == 512
    assert layout([(2, 0)]).token_budget == 1024


def test_the_plan_gives_a_servers_room_for_keys():
    """Qwen3-8B has 15.3 GiB of weights, and a token 36 layers of 8 keys and 8 values of 128 numbers."""
    planned = plan(H100S, "--data.max_tokens 384 --rollout.max_tokens 16000", "qwen3-8B")
    number = int((0.8 * 78 - 15.26) * 2**30 / (36 * 16 * 128 * 2) / 16_384)
    assert f"a KV cache for about {number} sequences of full length (16,384 tokens)" in " ".join(planned.advice)


@settings(max_examples=25)
@given(
    model=st.sampled_from([script.name for script in all_scripts()]),
    num_nodes=st.integers(1, 64),
    max_tokens=st.sampled_from([256, 16_000]),
)
@example(model="qwen3-235B-A22B", num_nodes=5, max_tokens=256)
@example(model="qwen3-235B-A22B", num_nodes=6, max_tokens=16_000)
@example(model="kimi-k2", num_nodes=32, max_tokens=256)
@example(model="qwen3-32B", num_nodes=1, max_tokens=256)
def test_in_what_is_picked_the_trainer_fits_and_a_server_holds_a_full_sequence(model, num_nodes, max_tokens):
    shape, gpu = shape_of(model), HARDWARE["H100"].gpu_bytes
    try:
        planned = plan(H100S * num_nodes, f"--cluster.nodes {num_nodes} --rollout.max_tokens {max_tokens}", model)
    except InputError as refusal:  # Only where weights, gradients and optimizer alone take a third of all memory.
        assert "won't fit" in str(refusal) and 18 * num_parameters(shape) > 8 * num_nodes * gpu / 3
        return
    chosen, length = planned.layout, min(shape.context_length, 1024 + max_tokens)
    assert warnings(planned) == [] and planned.memory.total <= 0.88 * gpu
    assert chosen.token_budget * chosen.parallel.cp >= length
    for size in set(chosen.server_sizes):  # As SGLang sizes its cache, from what is free when it starts.
        heads = max(1, shape.num_kv_heads // size)
        kv_rank = getattr(shape.layers[0].attention, "kv_rank", 0)
        token = kv_rank + shape.rope_size if kv_rank else 2 * heads * shape.head_size
        need = 2 * (
            num_parameters(shape) / size
            + length * sum(type(x.attention).__name__ != "GatedDeltaNet" for x in shape.layers) * token
        )
        assert need <= (0.6 * (gpu - planned.memory.weights) if chosen.colocated else 0.8 * gpu)


@pytest.mark.parametrize(
    ("model", "num_nodes"),
    [("qwen3-8B", 1), ("qwen3-30B-A3B", 1), ("qwen2.5-72B", 8), ("qwen3-235B-A22B", 16), ("deepseek-v3", 32)],
)
def test_with_no_layout_given_one_is_picked_that_fits(model, num_nodes):
    planned = plan(H100S * num_nodes, f"--cluster.nodes {num_nodes}", model)
    assert (warnings(planned), planned.memory.total < HARDWARE["H100"].gpu_bytes) == ([], True)


@settings(max_examples=20)
@given(
    model=st.sampled_from([script.name for script in all_scripts() if "B" in script.name]),
    num_nodes=st.integers(1, 5),
    per_node=st.sampled_from([1, 2, 4, 8]),
)
def test_what_is_picked_can_always_work(model, num_nodes, per_node):
    try:
        chosen = layout([(64, per_node)] * num_nodes, f"--cluster.nodes {num_nodes}", model)
    except InputError as refusal:
        memory = num_nodes * per_node * HARDWARE["H100"].gpu_bytes
        assert "won't fit" in str(refusal) and 18 * num_parameters(shape_of(model)) > memory / 3
        return
    shape, parallel = shape_of(model), chosen.parallel
    assert (
        max(shape.num_kv_heads, parallel.tp) % min(shape.num_kv_heads, parallel.tp)
        == shape.num_heads % parallel.tp
        == 0
    )
    assert sum(chosen.trainer_bundles + chosen.server_bundles) <= num_nodes * per_node


@given(num_stages=st.integers(1, 16), more=st.integers(0, 80))
def test_stages_hold_each_layer_once_and_the_last_has_the_fewest(num_stages, more):
    stages = Parallelism(pp=num_stages).stages(num_stages + more)
    assert [layer for stage in stages for layer in stage] == list(range(num_stages + more))
    assert {len(stage) - len(stages[-1]) for stage in stages} <= {0, 1}


@pytest.mark.parametrize(
    ("arguments", "obstacle"),
    [
        ("--rollout.colocate", "rollout.colocate"),
        ("--rollout.max_staleness 1", "rollout.max_staleness"),
        ("--run.deterministic", "run.deterministic"),
        ("--optimizer.updates 2", "optimizer.updates"),
        ("--algorithm.name ppo", "a critic"),
        ("--algorithm.name reinforce++", "algorithm.normalize"),
    ],
)
def test_the_trainer_overlaps_on_gpus_of_its_own_unless_that_would_change_the_gradient(arguments, obstacle):
    assert [layout(*each).overlaps for each in ([H100S], [[(2, 0)]], [H100S, arguments])] == [True, False, False]
    with pytest.raises(InputError, match=f"trainer.overlap can't go with .*{obstacle}"):
        layout(H100S, f"{arguments} --trainer.overlap true")


@pytest.mark.parametrize(
    ("nodes", "arguments", "problem"),
    [
        ([(2, 0)], "--rollout.fp8", "needs SGLang servers"),
        (H100S, "--rollout.fp8 --rollout.sync disk", "needs rollout.sync broadcast"),
        (H100S, "--rollout.fp8 --trainer.dtype float32", "needs a trainer in bfloat16"),
        ([(2, 0)], "--rollout.fp8 --cluster.hardware GB200 --cluster.autoscale", "needs Hopper"),
        (H100S, "--rollout.sync delta --rollout.colocate", "can't go with rollout.colocate"),
    ],
)
def test_a_sync_that_servers_could_not_take_is_refused(nodes, arguments, problem):
    with pytest.raises(InputError, match=problem):
        layout(nodes, arguments)


def test_fp8_needs_whole_blocks_on_each_gpu_and_corrects_for_the_servers_logprobs():
    assert layout([(64, 8)] * 2, "--rollout.fp8 --cluster.nodes 2 --rollout.tp 2", "qwen3-30B-A3B").serves_fp8
    with pytest.raises(InputError, match=r"shape \[768, 2048\], and rollout\.tp is 4"):
        layout([(64, 8)] * 2, "--rollout.fp8 --cluster.nodes 2 --rollout.tp 4", "qwen3-30B-A3B")
    assert parse(["--model", "qwen", "--rollout.fp8"]).config.algorithm.tis == 2

"""What only the pretend GPU can count, and that it refuses what a real one would."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from actors.doctor import fixtures, training
from actors.engine.decoder import Decoder
from actors.engine.scheduler import Scheduler
from actors.weights.transfer.broadcast import BroadcastGroup
from tests.actors.engine.test_scheduler import wanted
from tests.commands import ROOT, User, succeeded
from tests.gpu.counting import group
from tests.training import make_trainer

pytestmark = [pytest.mark.gpu, pytest.mark.pretend_gpu, pytest.mark.usefixtures("megatron")]


@pytest.fixture
def counting():
    from tests.pretend_gpu.placement import counting

    return counting


def test_a_layer_of_experts_takes_at_most_twice_a_dense_ones_kernels_for_any_number_of_them(bf16_models, counting):
    def layer(family, **sizes):
        """What a step of two layers takes more than one of one."""
        found = []
        for num_layers in (1, 2):
            trainer = make_trainer(bf16_models(family, num_hidden_layers=num_layers, **sizes), dtype="bfloat16")
            trainer.optimizer.step = lambda _: 0.0
            with counting() as counts:
                trainer.train(group(20, 2, 20), 1)
            found.append(counts)
        return found[1].kernels.total() - found[0].kernels.total(), found[1].waits.total() - found[0].waits.total()

    layer("qwen3_moe")  # Megatron sets itself up in its first step with experts.
    dense, few, many = layer("qwen3"), *(layer("qwen3_moe", num_experts=n, num_experts_per_tok=8) for n in (16, 64))
    print("Kernels and waits of a dense layer, and with 16 and 64 experts:", dense, few, many)
    assert few == many and 0 < few[0] <= 2 * dense[0] and few[1] == dense[1] == 0


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_a_decode_step_is_one_graph_and_one_wait_for_any_number_of_rows_and_layers(family, bf16_models, half, counting):
    found = []
    for num_rows, num_layers in ((3, 1), (30, 2)):
        scheduler = Scheduler(Decoder(bf16_models(family, num_hidden_layers=num_layers), half))
        scheduler.add(wanted([1, 2, 3], range(num_rows), max_new_tokens=9, top_p=0.9, top_k=50, temperature=0.7))
        for _ in range(2):
            scheduler.step()
        with counting() as counts:
            scheduler.step()
        found.append((counts.kernels["graph"], counts.waits.total(), counts.kernels.total()))
    assert found[0] == found[1] and found[0][:2] == (1, 1)


@pytest.fixture(scope="module")
def two_ranks(bf16_models, tmp_path_factory):
    user = User(tmp_path_factory.mktemp("ranks"), PYTHONPATH=ROOT, OMP_NUM_THREADS=1)
    succeeded(user.torchrun(2, ROOT / "tests/gpu/counting_ranks.py", bf16_models("qwen3_moe")))
    return json.loads((user.folder / "counts.json").read_text())


def test_with_expert_parallelism_a_layer_waits_once_for_the_sizes_of_its_exchange(two_ranks):
    assert two_ranks["waits of a forward pass"] == fixtures.TINY["num_hidden_layers"]
    assert two_ranks["waits of a backward pass"] == 0


def test_gradients_are_reduced_while_the_backward_pass_goes_on(two_ranks):
    assert two_ranks["attention passes left at the first reduction"] > 0


def test_a_sync_over_nccl_is_one_gather_and_one_broadcast_a_bucket_and_the_two_overlap(two_ranks):
    number = two_ranks["buckets"]
    assert number > 3 and two_ranks["collectives"] == {"allreduce_": number, "broadcast": number}
    assert two_ranks["order"] == ["gather", "send", *["gather", "flush", "send"] * (number - 1), "flush"]
    assert two_ranks["the server holds our weights"]


def test_a_server_that_dies_before_nccl_connects_costs_only_the_timeout():
    store = dist.HashStore()
    ours = BroadcastGroup(store, "test", "nccl", 0, 2, timedelta(seconds=0.2))
    before = set(threading.enumerate())
    with pytest.raises(RuntimeError, match=r"did not connect in 0\.2 seconds"):
        ours.send(torch.ones(4, dtype=torch.uint8, device="cuda"))
    ours.close()
    [connecting] = set(threading.enumerate()) - before
    BroadcastGroup(store, "test", "nccl", 1, 2, timedelta(seconds=60)).receive(4)  # It lets that thread end.
    connecting.join()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: torch.ones(2, device="cuda") + torch.ones(2), "two devices"),
        (lambda: torch.ones(2)[torch.zeros(1, dtype=torch.long, device="cuda")], "two devices"),
        (lambda: dist.all_reduce(torch.ones(2)), "NCCL got a host tensor"),
        (lambda: torch.ones(2, device="cuda").numpy(), "numpy"),
    ],
)
def test_the_pretend_gpu_refuses_what_cuda_does_in_any_thread(fault, message):
    with pytest.raises((RuntimeError, TypeError), match=message), ThreadPoolExecutor() as threads:
        threads.submit(fault).result()


def test_the_pretend_gpu_counts_waits_and_replays_no_python(counting):
    values, factor, graph = torch.ones(2, device="cuda"), 2, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = values * factor
        with pytest.raises(RuntimeError, match="waits for the GPU"):
            values.sum().item()
    values, factor = values.fill_(5) + 1, 3
    graph.replay()
    with counting() as counts:
        assert (result.tolist(), result.cpu().sum(), values[values > 0].shape) == ([10, 10], 20, (2,))
    assert counts.waits.total() == 3


def test_transformers_has_the_same_gradient_on_the_pretend_gpu_as_on_the_cpu(bf16_models):
    batch = fixtures.make_batch(1, 12)
    on_gpu, on_cpu = (
        training.gradient_by_transformers(bf16_models("qwen3_moe"), batch, torch.device(each), torch.float32)
        for each in ("cuda", "cpu")
    )
    torch.testing.assert_close({name: each.cpu() for name, each in on_gpu.items()}, on_cpu)

"""A sync at real size, on one of eight ranks that share the experts. Its tensors have shapes and no memory."""

import json
import sys
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tandem.planner.parallelism import Parallelism
from tests.commands import ROOT, User, succeeded
from tests.shapes import shape_of


@pytest.mark.slow
def test_qwen3_30b_takes_under_300_collectives(tmp_path):
    found = json.loads(succeeded(User(tmp_path, PYTHONPATH=ROOT).run(sys.executable, __file__)).stdout.splitlines()[-1])
    assert found.keys() == {"all_reduce", "broadcast", "bytes"}
    assert found["all_reduce"] == found["broadcast"] < 150
    assert found["bytes"] == pytest.approx(2 * 30.5e9, rel=0.01)


def count_collectives():
    from megatron.core import parallel_state
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from actors.compute.device import Compute
    from actors.trainer.gather import Gather
    from actors.trainer.model.base import ModelOptions
    from actors.trainer.model.gpt import PackedGPT
    from actors.trainer.patches.setup import start_megatron
    from actors.weights.transfer import sender

    model, parallel, counts = shape_of("qwen3-30B-A3B"), Parallelism(dp=8, ep=8), Counter()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    parallel_state.initialize_model_parallel = partial(
        parallel_state.initialize_model_parallel, create_gloo_process_groups=False
    )
    start_megatron(compute := Compute(torch.device("meta"), torch.bfloat16), parallel)
    gather = Gather(PackedGPT(model, compute, parallel, ModelOptions()))

    class CountingGroup(sender.BroadcastGroup):
        def __init__(self, *_):
            self._device, self._under_way = compute.device, None

        def _broadcast(self, tensor):
            counts.update(broadcast=1, bytes=tensor.nbytes)

    for name in ("all_gather_into_tensor", "all_reduce", "all_to_all_single", "broadcast", "gather"):
        setattr(dist, name, lambda *_, name=name, **__: counts.update([name]))
    ours = sender.Sender(
        model, lambda bucket, _: gather(bucket, "bfloat16"), compute.device, "bfloat16", 512 << 20, is_source=True
    )
    ours._group = CountingGroup()
    ours.broadcast()
    print(json.dumps(counts))


if __name__ == "__main__":
    count_collectives()

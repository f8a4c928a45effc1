"""One rank of test_methods.py, under torchrun."""

import pickle
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from actors.compute import device
from actors.trainer.patches.setup import start_megatron
from actors.weights.files import read_tensor
from actors.weights.mapping import join
from tandem.images.processor import Images
from tandem.images.store import ImageStore
from tandem.models.adapters.peft_folder import read_adapter
from tandem.models.config import read_architecture
from tandem.models.weights import stored_tensors
from tests.device import DEVICE
from tests.training import gradients, make_trainer, weights


def train(parallel, folder, batch, adapter=None, reference=None, head=None, steps=1, store=None, **options):
    options["images"] = store and Images(folder, read_architecture(folder), ImageStore(store))
    trainer = make_trainer(folder, parallel, **{"budget": 48, "lr": 0, "clip_grad": 1e9} | options)
    if adapter:
        trainer.policy.adapter.load(read_adapter(adapter, trainer.policy.architecture)[1])
    for rule, held in trainer.frozen["reference"].model.held.items() if reference else ():
        held.fill(join(rule, [read_tensor(stored_tensors(reference)[name]) for name in rule.parts]))
    if value_head := head and getattr(trainer.trained["critic"].model, "value_head", None):
        value_head.load_state_dict(head)
    for step in range(1, steps + 1):
        metrics = trainer.train(batch, step)
    of_critic = head and {name: each.to("cpu", copy=True) for name, each in trainer.gradients("critic")}
    return {"metrics": metrics, "gradients": gradients(trainer), "critic": of_critic, "weights": weights(trainer)}


def main(jobs):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    found = {}
    for layout, (parallel, by_method) in pickle.loads(jobs.read_bytes()).items():
        start_megatron(device.choose(DEVICE, "float32"), parallel)
        for method, job in by_method.items():
            print("Beginning", layout, method, flush=True)
            found[layout, method] = train(parallel, **job)
        parallel_state.destroy_model_parallel()
    torch.save(found, jobs.parent / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

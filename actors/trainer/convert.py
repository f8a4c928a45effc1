"""From a Hugging Face folder to a torch_dist checkpoint, as one of the ranks that torchrun starts."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist

from actors import device
from actors.trainer.checkpoint import Saving
from actors.trainer.model import Policy, start_megatron
from actors.weights.files import read_tensor
from actors.weights.mapping import import_tensors
from tandem import publish
from tandem.errors import InputError
from tandem.models.architecture import read_architecture
from tandem.models.scripts import check_model_args
from tandem.models.weights import DTYPES, check_weights
from tandem.run import checkpoints


def convert(source: Path, target: Path, model_args: Sequence[str]) -> None:
    """Writes `target/release`. The ranks share the layers, so that each holds only its part of the model."""
    model = read_architecture(source)
    check_model_args(model_args, model, "MODEL_ARGS")
    stored = check_weights(source, model)
    if checkpoints.saved_steps(target):
        raise InputError(f"{target} holds a run's checkpoints. Give --save another folder.")
    if "RANK" not in os.environ:
        raise InputError("Start this with torchrun, such as: torchrun --nproc-per-node 1 convert_hf_to_torch_dist.py")

    # Any mix of dtypes, and float16, fits in float32 without loss.
    dtype = "bfloat16" if {DTYPES.get(tensor.dtype) for tensor in stored.values()} == {"bfloat16"} else "float32"
    compute = device.choose("auto", dtype, index=int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group(compute.backend)
    size = dist.get_world_size()
    start_megatron(compute, max(n for n in range(1, size + 1) if size % n == 0 and model.num_layers % n == 0))
    policy = Policy(model, compute)
    import_tensors(model, policy.parameters_by_global_name(), lambda name: read_tensor(name, stored[name]))
    release = target / checkpoints.RELEASE
    if dist.get_rank() == 0:
        publish.begin_folder(release)
    dist.barrier()
    Saving(publish.draft_of(release), policy, optimizer=None, copy=False).finish()
    if dist.get_rank() == 0:
        publish.finish_folder(release)
        publish.write_file(target / checkpoints.TRACKER, checkpoints.RELEASE)
    dist.destroy_process_group()

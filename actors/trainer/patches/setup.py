"""Sets Megatron up in a rank's process: applies the patches, and creates the process groups."""

import torch
from megatron.core import parallel_state, tensor_parallel

from actors.compute.device import Compute
from actors.trainer.patches import workarounds
from tandem.planner.parallelism import Parallelism


def start_megatron(compute: Compute, parallel: Parallelism) -> None:
    """Call it once in each rank, after torch.distributed is initialized and before a model is built."""
    torch.set_num_threads(torch.get_num_threads())  # Pins MKL's thread count, or a sync would change the bits.
    if not compute.on_gpu:
        from actors.trainer.patches import cpu_adapter

        cpu_adapter.install()
        cpu_adapter.reuse_one_rank_groups()
    workarounds.fuse_gradient_norm()
    workarounds.fuse_without_apex()
    workarounds.silence_unknown_mlp_warning()
    workarounds.fix_latent_attention_imports()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        context_parallel_size=parallel.cp,
        expert_model_parallel_size=parallel.ep,
        expert_tensor_parallel_size=1,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # Nothing is random, but its layers ask for a generator.

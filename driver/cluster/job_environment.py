"""The environment variables of a job, which its actors and servers get too."""

from collections.abc import Iterable, Mapping

from tandem.config.schema import Config
from tandem.planner.layout import Layout
from tandem.system.environment import (
    GPU_ENV,
    MALLOC_TUNING,
    bypass_proxy,
    forwarded,
    python_path,
    without_expandable_segments,
)
from tandem.system.hidden_values import HIDDEN

CORE_DUMP_FLAGS = (
    "skip_nonrelocated_elf_images,skip_global_memory,skip_shared_memory,skip_local_memory,skip_constbank_memory"
)


def job_environment(
    config: Config, layout: Layout, head: str | None, node_addresses: Iterable[str], shell: Mapping[str, str]
) -> dict[str, str]:
    """Returns the variables, without secrets. Later wins: our defaults, the shell's NCCL_* and the like, `env`.

    The driver may not know the head's address or the nodes' NVLink, so the job calls this again when it does.
    """
    env = {"PYTHONUNBUFFERED": "1", "RAY_USE_UVLOOP": "0", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    if head is not None:
        env["MASTER_ADDR"] = head
    if layout.nvlink is not None:
        env["NCCL_NVLS_ENABLE"] = str(int(layout.nvlink))
    if layout.device == "cuda":
        env |= GPU_ENV | ({"NCCL_CUMEM_ENABLE": "0"} if layout.engine == "attached" else {})
    else:
        env["GLIBC_TUNABLES"] = shell.get("GLIBC_TUNABLES", MALLOC_TUNING)
    if config.cluster.cuda_core_dump:
        env |= {
            "CUDA_ENABLE_COREDUMP_ON_EXCEPTION": "1",
            "CUDA_COREDUMP_SHOW_PROGRESS": "1",
            "CUDA_COREDUMP_GENERATION_FLAGS": CORE_DUMP_FLAGS,
            "CUDA_COREDUMP_FILE": f"{config.run.dir}/cuda_coredump_%h.%p.%t",
        }
    env |= forwarded(shell) | {name: value for name, value in config.env.items() if not HIDDEN.fullmatch(value)}
    if layout.colocated:
        env = without_expandable_segments(env)
    # These two are lists that the job can't work without, so the user's entries are added to ours.
    env |= python_path({**shell, **config.env})
    return env | bypass_proxy([*([head] if head else []), *node_addresses], {**shell, **config.env})

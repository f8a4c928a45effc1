"""The environment variables of a job, which its actors and servers get too."""

from collections.abc import Iterable, Mapping

from tandem.config.schema import Config
from tandem.planner.layout import Layout
from tandem.system import environment
from tandem.system.hidden_values import HIDDEN

NOT_DUMPED = "nonrelocated_elf_images", "global_memory", "shared_memory", "local_memory", "constbank_memory"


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
        env |= environment.GPU_ENV | ({"NCCL_CUMEM_ENABLE": "0"} if layout.engine == "attached" else {})
    else:
        env["GLIBC_TUNABLES"] = shell.get("GLIBC_TUNABLES", environment.MALLOC_TUNING)
    if config.cluster.cuda_core_dump:
        env |= {
            "CUDA_ENABLE_COREDUMP_ON_EXCEPTION": "1",
            "CUDA_COREDUMP_SHOW_PROGRESS": "1",
            "CUDA_COREDUMP_GENERATION_FLAGS": ",".join(f"skip_{part}" for part in NOT_DUMPED),
            "CUDA_COREDUMP_FILE": f"{config.run.dir}/cuda_coredump_%h.%p.%t",
        }
    env |= environment.forwarded(shell)
    env |= {name: value for name, value in config.env.items() if not HIDDEN.fullmatch(value)}
    if layout.colocated:
        env = environment.without_expandable_segments(env)
    # These two are lists that the job can't work without, so the user's entries are added to ours.
    env |= environment.python_path({**shell, **config.env})
    return env | environment.bypass_proxy([*([head] if head else []), *node_addresses], {**shell, **config.env})

"""Reads a node's CPUs, GPUs and memory from `nvidia-smi` and the operating system."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tandem.system.errors import InputError
from tandem.system.messages import count


@dataclass(frozen=True)
class Hardware:
    gpus_per_node: int
    generation: str
    gpu_bytes: int


HARDWARE = {
    "H100": Hardware(8, "Hopper", 79 << 30),
    "H200": Hardware(8, "Hopper", 140 << 30),
    "B200": Hardware(8, "Blackwell", 179 << 30),
    "GB200": Hardware(4, "Blackwell", 185 << 30),
    "GB300": Hardware(4, "Blackwell", 277 << 30),
}


@dataclass(frozen=True)
class Node:
    address: str
    cpus: float
    gpus: int = 0
    gpu_name: str | None = None
    """It is None if `nvidia-smi` was not run, or found no GPU."""
    nvlink: bool | None = None
    """It is None if `nvidia-smi` was not run."""
    gpu_bytes: int | None = None
    host_bytes: int | None = None

    @property
    def memory_per_gpu(self) -> int | None:
        """Caps the GPU's bytes at HARDWARE's figure, so that a dry run plans the same layout as the real run."""
        listed = HARDWARE[self.kind].gpu_bytes if self.kind else None
        return min(filter(None, [self.gpu_bytes, listed]), default=None)

    @property
    def kind(self) -> str | None:
        """The node's key in HARDWARE, such as `H100`."""
        return next((word for word in re.split(r"[\s-]+", self.gpu_name or "") if word in HARDWARE), None)

    def describe(self) -> str:
        if not self.gpus:
            return f"{count(self.cpus, 'CPU')}, no GPU"
        details = [count(self.cpus, "CPU"), f"{self.gpus} x {self.gpu_name or 'GPU'}"]
        if self.kind:
            details.append(HARDWARE[self.kind].generation)
        if self.nvlink is not None:
            details.append("NVLink" if self.nvlink else "no NVLink")
        return ", ".join(details)


def this_node(address: str = "127.0.0.1") -> Node:
    names = _visible(_nvidia_smi("--query-gpu=name", "--format=csv,noheader").splitlines())
    host_bytes = memory_limit()
    if not names:
        return Node(address, num_cpus(), nvlink=False, host_bytes=host_bytes)
    sizes = _nvidia_smi("--query-gpu=memory.total", "--format=csv,noheader,nounits").splitlines()
    gpu_bytes = min((int(mib) << 20 for mib in sizes if mib.strip().isdecimal()), default=None)
    nvlink = has_nvlink(_nvidia_smi("topo", "-m"))
    return Node(address, num_cpus(), len(names), names[0].strip(), nvlink, gpu_bytes, host_bytes)


def has_nvlink(topology: str) -> bool:
    """Says whether the output of `nvidia-smi topo -m` links two GPUs. The `NV#` in its legend doesn't count."""
    rows = re.sub(r"\x1b\[[0-9;]*m", "", topology).splitlines()
    return any(re.match(r"GPU\d+\s.*\bNV\d+\b", row) for row in rows)


def num_cpus() -> int:
    """Counts the processors that this process may use, within its affinity and its container's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cpus, int(quota) // int(period)))
    except (OSError, ValueError):
        return cpus


def memory_limit(cgroups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """Returns the machine's memory, or the lower limit that a container or Slurm has set for this process."""
    limits = [psutil.virtual_memory().total]
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for each in (path := Path(group.lstrip("/")), *path.parents):
            with suppress(OSError, ValueError):
                limits.append(int((cgroups / controllers / each / name).read_text()))
    return min(limits)


def num_cores() -> int:
    """Counts the usable physical cores. Matrix products gain nothing from a core's second thread."""
    return min(num_cpus(), psutil.cpu_count(logical=False) or num_cpus())


def _visible(names: list[str]) -> list[str]:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name for name in names if name.strip()]
    if chosen is None:
        return names
    return names[: sum(bool(re.match(r"\d|GPU-|MIG-", device.strip())) for device in chosen.split(","))]


def _nvidia_smi(*arguments: str) -> str:
    """Returns its output, or "" on a machine where it is missing or finds no driver."""
    if not shutil.which("nvidia-smi"):
        return ""
    try:
        result = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        raise InputError("nvidia-smi gave no answer in 60 seconds: a GPU or its driver is stuck.") from None
    return result.stdout if result.returncode == 0 else ""

"""Times an all-reduce over all ranks, and shows each node's interface. `tandem doctor --on SERVICE` runs it."""

import os
import re
import socket
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from actors.compute import device
from tandem.system.hardware import this_node

REPEATS = 5


def main() -> int:
    compute = device.choose("auto", "float32", local_rank := int(os.environ["LOCAL_RANK"]))
    with tempfile.NamedTemporaryFile(prefix="tandem-nccl-") as log:
        os.environ |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", "NCCL_DEBUG_FILE": log.name}
        dist.init_process_group(compute.backend, timeout=timedelta(minutes=5))
        rank, size = dist.get_rank(), dist.get_world_size()
        values = torch.full((1 << 28 if compute.on_gpu else 1 << 22,), rank + 1.0, device=compute.device)
        dist.all_reduce(values)
        is_right = bool((values == size * (size + 1) / 2).all())
        chosen = re.findall(r"NET/(\w+) : Using (.*)", Path(log.name).read_text(errors="replace"))

    started = time.perf_counter()
    for _ in range(REPEATS):
        dist.all_reduce(values.zero_())
    values[0].item()  # It waits for the GPU.
    seconds = (time.perf_counter() - started) / REPEATS

    interface = " ".join(chosen[-1]) if chosen else os.environ.get("GLOO_SOCKET_IFNAME", "unknown")
    about = "" if local_rank else f"{socket.gethostname()}: {this_node().describe()}, interface {interface}"
    found: list[tuple[str, bool]] = [("", False)] * size
    dist.all_gather_object(found, (about, is_right))
    if rank == 0:
        print(*(line for line, _ in found if line), sep="\n")
        # Each rank sends and receives 2(n-1)/n of the tensor, which is how NCCL's own tests count.
        rate = values.nbytes * 2 * (size - 1) / size / seconds / 1e9
        verdict = "right" if all(right for _, right in found) else "WRONG"
        what = f"All-reduce of {values.nbytes >> 20} MiB on {size} ranks by {compute.backend}"
        print(f"{what}: {verdict}, {rate:.2f} GB/s")
    dist.destroy_process_group()
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())

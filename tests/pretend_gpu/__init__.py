"""A pretend H100, so that a machine without a GPU can take Tandem's CUDA branches.

Numbers are computed on the CPU, and each storage bears a note of where it would be. Code outside torch sees `cuda:0`.
It raises where CUDA would: where two devices meet, NCCL gets a host tensor, or a graph's capture waits for the GPU. It
counts kernels, waits of the host, collectives, compilations and bytes.

It doesn't run CUDA's kernels, Triton or TransformerEngine, and has no streams, so it finds no race and tells no speed.

    python -m tests.pretend_gpu COMMAND...    runs a command, and all that it starts, on the pretend GPU
"""

import os
from pathlib import Path

FOLDER = "PRETEND_GPU"
SITE = Path(__file__).with_name("site")


def environment(folder):
    """The variables under which any process has the pretend GPU. Its processes share `folder`."""
    from importlib.metadata import version

    release = version("torch").partition("+")[0]  # The driver refuses a build that is called +cpu.
    (listing := Path(folder, f"torch-{release}.dist-info")).mkdir(parents=True, exist_ok=True)
    (listing / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {release}\n")
    return {
        FOLDER: str(folder),
        "PYTHONPATH": os.pathsep.join(
            map(str, [SITE, folder, SITE.parents[2], *filter(None, [os.getenv("PYTHONPATH")])])
        ),
        "PATH": os.pathsep.join([str(SITE), os.environ["PATH"]]),
    }


def install():
    """Call it before Megatron, transformers or Tandem's actors are imported."""
    from tests.pretend_gpu import kernels, placement, runtime

    placement.install()
    kernels.install()
    runtime.install()

"""The `modal:` section of `site.yaml`."""

from typing import Annotated

from pydantic import Field

from driver.launchers.site import RemotePath, SiteSettings, Word, Words, matching


class ModalSettings(SiteSettings):
    gpu: str | None = None
    """A node's GPUs, such as `L4` or `H100:8`. Defaults to `cluster.hardware` or H100. A cluster takes whole nodes."""
    cpus: float | None = Field(None, gt=0)
    """Cores per node. Defaults to 4 per GPU."""
    memory_gib: float | None = Field(None, gt=0)
    """Memory per node. Defaults to 32 per GPU."""
    rdma: bool = True
    """Use RDMA between the nodes of a cluster."""
    hours: float = Field(24, ge=1 / 3600, le=24)
    """The time limit of one call. Modal allows no more than 24."""
    grace_minutes: float = Field(15, gt=0)
    """How long before the time limit the run starts its last checkpoint. At most a quarter of `modal.hours`."""
    retries: int = Field(10, ge=0, le=10)
    """How often Modal resumes a run that ran out of time or lost a node."""
    secrets: Annotated[tuple[Word, ...], Words] = ()
    """Named secrets of your workspace."""
    volumes: Annotated[str, matching(r"[\w.-]{1,50}", "be a short, plain name")] = "tandem"
    """The prefix of the volumes' names, which end in `-models`, `-data`, `-runs` and `-checkpoints`."""
    root: RemotePath = "/tandem"
    """The folder in which the volumes are mounted."""
    image: Word = "nvidia/cuda:13.0.1-devel-ubuntu24.04"
    """The image to which Python and `image/requirements.txt` are added."""


SETTINGS = ModalSettings

"""The `lepton:` section of `site.yaml`."""

from typing import Annotated, Literal

from pydantic import Field

from driver.launchers.site import RemotePath, SiteSettings, Word, Words


class LeptonSettings(SiteSettings):
    image: Word | None = None
    """Required. The container image. `image/Dockerfile` builds one."""
    shape: Word | None = None
    """Required. A node's resource shape, such as `gpu.8xh100-sxm`."""
    mounts: Annotated[tuple[str, ...], Words] = ()
    """Required. `PATH:MOUNT_PATH:VOLUME`, such as `/team:/mnt/team:node-nfs:shared`."""
    storage: RemotePath | None = None
    """The folder for models, data and runs. Defaults to `tandem/` in the first mount."""
    node_group: str | None = None
    """The name of the node group to run in."""
    python: str = "python"
    """The interpreter in the image."""
    pull_secrets: Annotated[tuple[Word, ...], Words] = ()
    """The secrets with which a private image is pulled."""
    secrets: Annotated[tuple[Word, ...], Words] = ()
    """Secrets to take from Lepton's store, as `NAME` or `VARIABLE=NAME`."""
    upload_secrets: bool = False
    """Add the secrets of your shell, `.env` and settings to the store, as private ones, if it lacks them."""
    priority: int | None = Field(None, ge=1, le=9)
    """The job's priority in the queue, where 9 is the highest."""
    can_preempt: bool = False
    """The job may take the nodes of a job with a lower priority."""
    can_be_preempted: bool = False
    """The job may lose its nodes to a job with a higher priority."""
    visibility: Literal["public", "private"] | None = None
    """Who in the workspace can see the job."""
    shared_memory_mib: int | None = Field(None, ge=0)
    """The size of `/dev/shm`, where Ray keeps batches."""
    retries: int = Field(2, ge=0)
    """How often Lepton starts a job again that lost a node. A run that fails by itself is not repeated."""


SETTINGS = LeptonSettings

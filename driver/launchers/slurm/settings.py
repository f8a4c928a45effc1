"""The `slurm:` section of `site.yaml`."""

from typing import Annotated

from pydantic import Field

from driver.launchers.site import SiteSettings, Word, Words, matching
from tandem.config.kinds import Folder, Interpreter

SlurmTime = Annotated[str, matching(r"\d+(-\d+)?(:\d+){0,2}", "look like 90 (minutes), 4:00:00 or 2-00:00:00")]
SlurmSize = Annotated[str, matching(r"(?i)\d+([KMGT]B?)?", "look like 200G")]
Option = Annotated[str, matching(r"--[a-z][a-z-]*(=.+)?", "look like --constraint=ib")]


class SlurmSettings(SiteSettings):
    VARIABLES = {key: key.upper() for key in ("partition", "account", "exclude")}
    VARIABLES |= {"time": "TIME_LIMIT", "gpus": "NUM_GPUS", "cpus": "CPUS_PER_TASK", "memory": "MEM"}
    VARIABLES |= {"name": "JOB_NAME", "log_dir": "OUTPUT_DIR", "port": "MASTER_PORT"}

    partition: Word | None = None
    """The partition. `PARTITION` sets it too."""
    account: Word | None = None
    """The account to charge. `ACCOUNT` sets it too."""
    qos: Word | None = None
    """The quality of service."""
    time: SlurmTime | None = None
    """The time limit, or `TIME_LIMIT`. Defaults to the partition's."""
    gpus: int | None = Field(None, ge=0)
    """GPUs per node, or `NUM_GPUS`. Defaults to `cluster.gpus_per_node`, or to all that the partition's nodes have."""
    cpus: int | None = Field(None, ge=1)
    """CPUs per node, or `CPUS_PER_TASK`. Defaults to all of an exclusive node, and otherwise to 8 per GPU."""
    memory: SlurmSize | None = None
    """Memory per node, or `MEM`. Defaults to all of an exclusive node."""
    exclusive: bool = True
    """Share the nodes with no other job."""
    exclude: Word | None = None
    """Nodes to avoid, or `EXCLUDE`."""
    log_dir: Folder | None = None
    """The folder for Slurm's log, or `OUTPUT_DIR`. Defaults to the run's `logs/`."""
    options: Annotated[tuple[Option, ...], Words] = ()
    """Further options of sbatch, such as `--constraint=ib`."""
    image: str | None = None
    """A container image for Pyxis: a `.sqsh` file, or a name in a registry."""
    mounts: Annotated[tuple[str, ...], Words] = ()
    """Further `SOURCE:TARGET` mounts for the container. The folders that the run names are mounted anyway."""
    python: Interpreter | None = None
    """The interpreter on the nodes. Defaults to the submitter's, or to the image's `python`."""
    requeue: bool | None = None
    """Requeue the job at its time limit or when a node is lost. Defaults to true for training, and otherwise false."""
    max_requeues: int = Field(50, ge=0)
    """How often the job may requeue itself."""
    grace_minutes: float = Field(10, gt=0)
    """How long before the time limit the run starts its last checkpoint. At most a quarter of `slurm.time`."""


SETTINGS = SlurmSettings
